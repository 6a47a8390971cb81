// Runs a Hugging Face folder's model on the tensors in a file, for same_transformers.py.
#include <cstdio>

#include "examples/models/transformers.h"
#include "examples/support/tokenizer.h"

namespace fr = freshet;

namespace {

using Tensors = std::map<std::string, fr::Tensor>;

/// The loss of each of 20 steps of AdamW, on that many replicas.
fr::Tensor tune(const std::string& folder, const Tensors& given, int replicas) {
  fr::Graph g;
  const fr::Values inputs{g.input("ids", fr::i64, {-1, -1}), g.input("labels", fr::i64, {-1, -1})};
  const fr::Value logits = examples::Decoder(examples::Config::read(folder)).logits(inputs[0]);
  const fr::Value loss = fr::nn::mean_softmax_cross_entropy(logits, inputs[1], {.ignore = -100});
  const fr::Op train = fr::AdamW({.learning_rate = 1e-4,
                                  .weight_decay = 0.1,
                                  .clip_norm = 1,
                                  .groups = {{.selects = fr::is_bias_or_norm, .weight_decay = 0}}})
                           .minimize(loss);
  std::vector<std::string> devices;
  for (int i = 0; i < replicas; ++i) devices.push_back("cpu:" + std::to_string(i));
  fr::Session session(g, {.strategy = fr::mirrored(devices)});
  fr::import_weights(session, folder);
  const fr::Step step = session.prepare({loss}, inputs, {train});
  std::vector<float> losses;
  const std::int64_t batch = given.at("ids").shape()[0] / 20;
  for (std::int64_t at = 0; at < 20 * batch; at += batch)
    losses.push_back(
        step({given.at("ids").rows(at, at + batch), given.at("labels").rows(at, at + batch)})[0]
            .item<float>());
  return losses;
}

fr::Tensor predict(const std::string& folder, const Tensors& given, bool generates) {
  const examples::Config config = examples::Config::read(folder);
  fr::Graph g;
  const auto input = [&](const char* name) {
    return given.contains(name) ? g.constant(given.at(name)) : fr::Value();
  };
  const examples::TransformerOptions options{.present = input("present"),
                                             .segments = input("segments")};
  fr::Value result;
  if (config.text("model_type") == "vit") {
    result = examples::vit(config, input("images")).logits;
  } else if (config.text("model_type") == "bert") {
    result = examples::bert(config, input("ids"), options).logits;
  } else if (generates) {
    examples::Decoder endless(config);
    endless.stops.clear();
    result = examples::generate(endless, input("ids"), {64, {.temperature = 0}, options.present});
  } else {
    result = examples::Decoder(config).logits(input("ids"), options);
  }
  fr::Session session(g);
  fr::import_weights(session, folder);
  return session.run({result})[0];
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 3)
    throw fr::Error(
        "it takes logits, generate, tokenize or a number of replicas to tune on; a model's folder; "
        "and a file of inputs, which it replaces");
  const auto& [task, folder, path] = std::tie(arguments[0], arguments[1], arguments[2]);
  const fr::TensorFile given = fr::read_safetensors(path);
  fr::Tensor result;
  if (task == "tokenize") {
    result = examples::Tokenizer(folder).encode(given.metadata.at("text"));
  } else if (task == "logits" || task == "generate") {
    result = predict(folder, given.tensors, task == "generate");
  } else {
    result = tune(folder, given.tensors, std::stoi(task));
  }
  fr::write_safetensors(path, {{{"result", result}}});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "dump_transformer: %s\n", error.what());
  return 1;
}
