// Writes one step of a workload for same_gradients.py: the inputs, the labels, the loss, each
// weight and each gradient. The file gets their elements as f64, and the output a line with each
// shape.
#include <fmt/format.h>

#include <fstream>

#include "examples/models/inception.h"
#include "examples/models/language_model.h"

namespace fr = freshet;

namespace {

void dump(const std::string& workload, const std::string& path) {
  fr::Graph g;
  const auto classes = [&](const fr::Shape& shape, int count) {
    return fr::cast(fr::random_uniform(g, shape, fr::f64) * count, fr::i32);
  };
  const bool is_lstm = workload == "lstm";
  const examples::LanguageModel model{96, 64, 256};
  const fr::Value x = is_lstm ? classes({100, 32}, 96) : fr::random_normal(g, {64, 28, 28, 1});
  const fr::Value y = is_lstm ? classes({100, 32}, 96) : classes({64}, 10);
  const fr::Value logits = is_lstm ? model.predict(x, model.zero_state(g, 32)).output
                                   : examples::inception_small(x, 10, true, 0);
  const fr::Value loss = fr::mean(fr::nn::softmax_cross_entropy(logits, y));
  fr::Values weights;
  fr::Ops disturb;  // so that no bias is zero, and no scale one
  for (const fr::Variable& weight : g.trainable_variables()) {
    weights.push_back(weight);
    disturb.push_back(weight.assign_add(fr::random_normal(g, weight.shape()) * 0.02));
  }
  fr::Values fetches{x, y, loss};
  fetches.insert(fetches.end(), weights.begin(), weights.end());
  for (const fr::Value& gradient : fr::gradients(loss, g.trainable_variables()))
    fetches.push_back(gradient);

  fr::Session session(g);
  session.run({}, {}, disturb);
  std::ofstream file;
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.open(path, std::ios::binary);
  for (const fr::Tensor& tensor : session.run(fetches)) {
    fmt::print("{}\n", fmt::join(tensor.shape(), " "));
    const fr::Tensor wide = tensor.to(fr::f64);
    file.write(reinterpret_cast<const char*>(wide.bytes().data()), std::ssize(wide.bytes()));
  }
  file.close();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 2 || (arguments[0] != "lstm" && arguments[0] != "inception_small"))
    throw fr::Error("it takes lstm or inception_small, and a file to write");
  dump(arguments[0], arguments[1]);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "dump_step: {}\n", error.what());
  return 1;
}
