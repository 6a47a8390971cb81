// Writes the texts of small graphs, which have every op and role between them, into a folder.
#include <freshet/freshet.h>

#include <filesystem>
#include <fstream>

namespace fr = freshet;

namespace {

using X = const fr::Value&;

fr::Value image(X x) { return fr::reshape(x, {-1, 2, 2, 1}); }
fr::Value labels(X x) { return fr::argmax(x); }
fr::Value twice(X x, const fr::LoopOptions& options, const std::function<fr::Value(X)>& body) {
  return fr::while_loop([](const fr::Values& s) { return s[0] < 2; },
                        [&](const fr::Values& s) { return fr::Values{s[0] + 1, body(s[1])}; },
                        fr::Values{x.graph().constant(0), x}, options)[1];
}
fr::Value either(X x) {
  return fr::cond(fr::sum(x) > 2, [&] { return fr::sin(x); }, [&] { return fr::exp(x); });
}
fr::Value counted(X x) {
  const fr::Variable total = x.graph().variable("total", {}, 0.0F);
  return twice(x, {}, [&](X y) { return fr::with_dependencies({total.assign_add(1)}, y * total); });
}

std::vector<std::function<fr::Value(X)>> models() {
  return {
      [](X x) { return fr::select(x > 0, fr::tanh(x), x / x); },
      [](X x) { return fr::gelu(fr::cast(x, fr::f16)); },
      [](X x) { return fr::pad(fr::slice(fr::transpose(x), 0, {1, 3}), {{1, 0}, {0, 2}}); },
      [](X x) { return fr::concat(fr::split(x, {1, 3}, 1), 1); },
      [](X x) { return fr::gather(x, labels(x), 1); },
      [](X x) { return fr::scatter(x, labels(x), 2, 1); },
      [](X x) { return fr::top_k(x, 2).values; },
      [](X x) { return fr::cumprod(x, 1); },
      [](X x) { return fr::max(x, 0) + fr::mean(x); },
      [](X x) { return fr::matmul(x, x, {.transpose_a = true}); },
      [](X x) {
        return fr::nn::conv2d(image(x), 2, 2,
                              {.bias = false, .kernel_initializer = fr::init::ones()});
      },
      [](X x) { return fr::max_pool(image(x), 2) + fr::avg_pool(image(x), 2); },
      [](X x) { return fr::nn::softmax_cross_entropy(x, labels(x)); },
      [](X x) { return fr::nn::softmax_cross_entropy(x, fr::softmax(x)); },
      [](X x) { return fr::nn::sigmoid_cross_entropy(x, 1); },
      [](X x) { return fr::nn::layer_norm(x); },
      [](X x) { return fr::nn::batch_norm(x, true); },
      [](X x) { return fr::nn::batch_norm(x, true, {.per_replica = true}); },
      [](X x) { return fr::nn::dropout(x, 0.5); },
      [](X x) { return fr::nn::attention(x, x, x, {.causal = true, .dropout = 0.5}); },
      [](X x) {
        return fr::custom_gradient({fr::floor(x)}, {x},
                                   [](const fr::Backward& b) { return b.gradients; })[0];
      },
      [](X x) { return fr::recompute([](X y) { return fr::sin(y); }, x); },
      [](X x) { return fr::scan([](X total, X row) { return total * row; }, x, fr::sum(x, 0)); },
      [](X x) { return fr::map_fn([](X row) { return fr::sin(row); }, x); },
      [](X x) {
        return twice(x, {.shapes = {{}, fr::Shape{-1, 4}}},
                     [](X y) { return fr::concat({y, y}, 0); });
      },
      [](X x) { return twice(x, {.recompute = true}, either); },
      [](X x) { return twice(x, {}, either); },
      either,
      counted};
}

}  // namespace

int main(int /*count*/, char** arguments) {
  const std::filesystem::path folder = arguments[1];
  std::filesystem::create_directories(folder);
  int count = 0;
  for (const auto& model : models()) {
    // The model alone, with its first and its second gradient, and with a training step.
    for (const int order : {0, 1, 2, 3}) {
      fr::Graph g;
      const fr::Value x = g.input("x", fr::f32, {order == 2 ? 2 : -1, 4});
      fr::Interface interface{{{"x", x}}, {{"y", model(x)}}};
      fr::Value& y = interface.outputs[0].second;
      for (int i = 0; i < order % 3; ++i) y = fr::gradients(y, {x})[0];
      if (order == 3 && g.trainable_variables().empty()) continue;
      if (order == 3) interface.targets = {{"train", fr::Sgd().minimize(fr::sum(y))}};
      const std::string path = folder / std::to_string(count++);
      fr::save_graph(g, path, interface);
      const std::vector text =
          fr::read_safetensors(path).tensors.at("freshet.graph").to_vector<std::uint8_t>();
      std::ofstream(path) << std::string(text.begin(), text.end());
    }
  }
}
