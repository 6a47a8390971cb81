// Exports models and the op table's rows, with what Freshet gives for some inputs, for
// same_exports.py. Usage: dump_exports FOLDER.
#include <freshet/onnx.h>

#include <algorithm>
#include <iostream>

#include "examples/models/inception.h"
#include "examples/models/language_model.h"
#include "examples/models/transformers.h"
#include "tests/ops/op_table.h"

namespace {

using namespace op_table;
using fr::Value;
using fr::Values;

/// Errors are relative to the largest expected value.
constexpr double kF32 = 2e-5;
constexpr double kF16 = 4e-3;
constexpr double kBf16 = 3e-2;

std::string folder;

/// A graph whose inputs each have a tensor for every run.
struct Case {
  explicit Case(std::string name) : name(std::move(name)) {}

  /// Sizes on which the runs disagree are unknown.
  Value input(const std::vector<fr::Tensor>& tensors, bool is_known = true) {
    fr::Shape shape = tensors[0].shape();
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (!is_known || shape[axis] != tensors.back().shape()[axis]) shape = shape.with(axis, -1);
    }
    const std::string own = "x" + std::to_string(interface.inputs.size());
    const Value x =
        interface.inputs.emplace_back(own, g.input(own, tensors[0].dtype(), shape)).second;
    runs.resize(tensors.size());
    for (std::size_t i = 0; i < runs.size(); ++i) runs[i].push_back({x, tensors[i]});
    return x;
  }
  Value input(const Input& first, const Input& second) {
    const auto seed = static_cast<unsigned>(interface.inputs.size());
    return input({make_tensor(first, fr::f32, seed), make_tensor(second, fr::f32, seed + 100)});
  }
  Value number(std::int64_t first, std::int64_t second) {
    return input(std::vector<fr::Tensor>{first, second});
  }
  Value training() { return fixed.emplace_back(g.input("training", fr::boolean, {}), false).input; }

  /// A tolerance of -1 compares only types and shapes.
  void dump(const Values& outputs, double tolerance = kF32) {
    for (const Value& y : outputs)
      interface.outputs.emplace_back("y" + std::to_string(interface.outputs.size()), y);
    fr::Session session(g, {.device = "cpu:0", .threads = 1});
    // Biases and statistics would otherwise be all 0 or all 1.
    for (unsigned seed = 0; const fr::Variable& v : g.variables()) {
      if (v.shape().rank() != 1) continue;
      const double middle = v.name().ends_with("gamma") || v.name().ends_with("variance") ? 1 : 0;
      session.set(v, make_tensor({{v.shape()[0]}, middle - 0.2, middle + 0.3}, v.dtype(), ++seed));
    }
    fr::export_onnx(session, folder + "/" + name + ".onnx", interface, {.fixed = fixed});
    for (int run = 0; fr::Feeds feeds : runs) {
      fr::TensorFile file{.metadata = {{"tolerance", std::to_string(tolerance)}}};
      for (std::size_t i = 0; i < feeds.size(); ++i)
        file.tensors[interface.inputs[i].first] = feeds[i].tensor;
      feeds.insert(feeds.end(), fixed.begin(), fixed.end());
      for (std::size_t i = 0; const fr::Tensor& y : session.run(outputs, feeds))
        file.tensors[interface.outputs[i++].first] = y.dtype() == fr::bf16 ? y.to(fr::f32) : y;
      fr::write_safetensors(folder + "/" + name + "." + std::to_string(run++) + ".safetensors",
                            file);
    }
  }

  std::string name;
  fr::Graph g;
  fr::Interface interface;
  fr::Feeds fixed;
  std::vector<fr::Feeds> runs;
};

/// How a row is exported.
struct Variant {
  const char* name;
  fr::DType dtype;
  bool is_known;
  /// Whether the inputs come in with their axes in other orders, each in its own.
  bool is_turned;
  bool differentiates;
  /// Whether the operands are in the file: floats as variables, and the rest as constants.
  bool has_weights = false;
};

Value add_operand(Case& c, Input spec, int index, const Variant& variant) {
  const auto rank = static_cast<int>(spec.shape.size());
  const int turn = variant.is_turned && rank > 1 && spec.values.empty() ? (index + 1) % rank : 0;
  std::vector<int> order(rank);
  for (int axis = 0; axis < rank; ++axis) order[(axis + turn) % rank] = axis;
  std::rotate(spec.shape.begin(), spec.shape.begin() + turn, spec.shape.end());
  const fr::Tensor tensor = make_tensor(spec, variant.dtype, index);
  if (!variant.has_weights) return fr::transpose(c.input({tensor}, variant.is_known), order);
  c.runs.resize(1);
  const bool is_variable = is_float(tensor.dtype()) && rank > 1;
  return fr::transpose(
      is_variable ? c.g.variable("w" + std::to_string(index), tensor.shape(), tensor).read()
                  : c.g.constant(tensor),
      order);
}

void dump_row(const Row& row, const std::string& name, const Variant& variant) {
  Case c(name + "-" + variant.name);
  Values inputs;
  Values smooth;
  for (const Input& spec : row.inputs) {
    inputs.push_back(add_operand(c, spec, static_cast<int>(inputs.size()), variant));
    if (!spec.dtype && spec.values.empty()) smooth.push_back(inputs.back());
  }
  Value y = row.build(inputs);
  if (smooth.empty() && variant.dtype != fr::f32) return;
  if (y.dtype() == fr::bf16) y = fr::cast(y, fr::f32);  // which NumPy lacks
  if (!variant.differentiates) return c.dump({y}, variant.dtype == fr::f16 ? kF16 : kF32);
  if (smooth.empty() || !is_float(y.dtype())) return;
  const Value wave = fr::sin(fr::range(c.g, fr::dim(fr::flatten(y, 0), 0), fr::f64)) + 0.5;
  Values gradients =
      fr::gradients({y}, smooth, {fr::reshape(fr::cast(wave, y.dtype()), fr::dims(y))});
  std::erase_if(gradients, [](const Value& each) { return !each.defined(); });
  if (!gradients.empty()) c.dump(gradients);
}

void dump_table() {
  for (int index = 0; const Row& row : table().rows) {
    std::string name = "op" + std::to_string(index++) + "-" + row.name;
    std::ranges::replace_if(name, [](char c) { return c == '/' || c == '.' || c == ' '; }, '_');
    if (row.inputs.empty()) continue;
    for (const Variant& variant : {Variant{"f32", fr::f32, true, false, false},
                                   {"f32-unknown", fr::f32, false, true, false},
                                   {"weights", fr::f32, true, true, false, true},
                                   {"f64", fr::f64, true, true, false},
                                   {"f16-unknown", fr::f16, false, false, false},
                                   {"gradient", fr::f32, true, true, true},
                                   {"gradient-unknown", fr::f32, false, false, true}})
      dump_row(row, name, variant);
  }
}

void dump_layers() {
  namespace nn = fr::nn;
  const std::map<std::string, std::function<Value(const Value&)>> layers{
      {"padded-pool",
       [](auto& x) { return fr::max_pool(fr::pad(x - 3, {{0, 0}, {1, 1}, {1, 1}, {0, 0}}), 3); }},
      {"padded-average",
       [](auto& x) {
         return fr::avg_pool(fr::pad(x, {{0, 0}, {1, 1}, {1, 1}, {0, 0}}), 3, {.padding = 1});
       }},
      {"norms", [](auto& x) { return nn::rms_norm(nn::layer_norm(nn::group_norm(x, 2))); }},
      {"training-norm", [](auto& x) { return nn::batch_norm(x, true); }},
      {"resize", [](auto& x) { return fr::resize(x, {fr::dim(x, 1) * 2, 5}); }},
      {"gru", [](auto& x) {
         const auto cell = [](const Value& row, const Values& state) {
           return nn::gru_cell(row, state);
         };
         return nn::dynamic_rnn(cell, fr::max(x, 2), {fr::zeros(x.graph(), {fr::dim(x, 0), 3})})
             .output;
       }}};
  for (const auto& [name, layer] : layers) {
    for (const bool is_known : {true, false}) {
      Case c("layers-" + name + (is_known ? "" : "-unknown"));
      const Value x = c.input(real({1, 6, 7, 2}),
                              real(is_known ? ref::Index{1, 6, 7, 2} : ref::Index{3, 9, 4, 2}));
      c.dump({layer(nn::conv2d(x, 4, 3))});
    }
  }
}

void dump_classifiers() {
  using namespace examples;
  for (const auto& [name, model, side] : {std::tuple{"inception_small", &inception_small, 28},
                                          {"inception_v3", &inception_v3, 75},
                                          {"inception_v4", &inception_v4, 75},
                                          {"resnet18", &resnet18, 64}}) {
    Case c(name);
    const Value images = c.input(real({1, side, side, 3}), real({3, side, side, 3}));
    c.dump({model(images, 10, c.training(), 0.2)});
  }
  Case any("resnet18-any-size");
  any.dump({resnet18(any.input(real({1, 40, 33, 3}), real({2, 47, 64, 3})), 10, false, 0)});
  Case mixed("inception_small-bf16");
  const auto policy = fr::mixed_precision(mixed.g, fr::bf16);
  const Value images = mixed.input(real({1, 28, 28, 1}), real({2, 28, 28, 1}));
  mixed.dump({inception_small(images, 10, mixed.training(), 0.2)}, kBf16);
  Case clips("clips");
  const Value frames = clips.input(real({2, 1, 28, 28, 1}), real({3, 2, 28, 28, 1}));
  const Value training = clips.training();
  clips.dump(
      {fr::mean(fr::map_fn([&](const Value& x) { return inception_small(x, 10, training, 0.2); },
                           frames, {.recompute = true}),
                0)});
}

void dump_recurrent() {
  const examples::LanguageModel model{11, 6, 8};
  for (const std::int64_t steps : {0, 4}) {
    Case c("language_model-" + std::to_string(steps));
    const Value tokens = c.input(integer({steps, 2}, 0, 11), integer({7, 3}, 0, 11));
    const Values state{c.input(real({2, 8}), real({3, 8})), c.input(real({2, 8}), real({3, 8}))};
    const fr::nn::Recurrent all = model.predict(tokens, state);
    c.dump({all.output, all.state[0], all.state[1]});
  }
  Case mixed("language_model-bf16");
  const auto policy = fr::mixed_precision(mixed.g, fr::bf16);
  const Value text = mixed.input(integer({4, 2}, 0, 11), integer({7, 3}, 0, 11));
  mixed.dump({model.predict(text, model.zero_state(mixed.g, fr::dim(text, 1))).output}, kBf16);
  // So cold that it always draws the likeliest token.
  for (const double temperature : {1.0, 1e-7}) {
    Case c(temperature == 1 ? "sample" : "sample-cold");
    const Value prompt = c.input(integer({1}, 0, 11), integer({4}, 0, 11));
    c.dump({model.sample(prompt, c.number(3, 9), temperature)}, temperature == 1 ? -1 : 0);
  }
  for (const bool reverse : {false, true}) {
    Case c(reverse ? "conv_lstm-reversed" : "conv_lstm");
    const Value clips = c.input(real({2, 3, 6, 5, 2}), real({3, 4, 6, 5, 2}));
    const Value lengths = c.input(integer({2}, 1, 4), integer({3}, 0, 5));
    const fr::nn::Recurrent all = fr::nn::dynamic_rnn(
        [](const Value& x, const Values& state) { return fr::nn::conv_lstm_cell(x, state, 3); },
        clips, Values(2, fr::zeros(c.g, {fr::dim(clips, 0), 6, 5, 4})),
        {.lengths = reverse ? lengths : Value(), .reverse = reverse});
    c.dump({all.output, all.state[1], fr::gradients(fr::sum(all.output), {clips})[0]});
  }
}

void dump_transformers() {
  const std::string common = R"("hidden_size": 8, "num_attention_heads": 4, "num_hidden_layers": 2,
    "intermediate_size": 12, "max_position_embeddings": 32, "vocab_size": 11, "eos_token_id": 4})";
  for (const std::string& config :
       {std::string(R"({"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 2,
                        "n_positions": 32, "vocab_size": 11})"),
        R"({"model_type": "llama", "num_key_value_heads": 2, )" + common}) {
    const examples::Decoder decoder({config, "config"});
    for (const std::int64_t most : {1, 12}) {
      Case c("generate-" + decoder.config.text("model_type") + "-" + std::to_string(most));
      const auto shared = c.g.scope("", fr::Reuse::automatic);
      const Value prompts = c.input(integer({1, 3}, 0, 11), integer({3, 5}, 0, 11));
      const Value padding = c.input(integer({1, 1}, 0, 1), integer({3, 1}, 0, 4));
      c.dump(
          {examples::generate(decoder, prompts,
                              {.tokens = c.number(most, 7),
                               .sampling = {.temperature = 0},
                               .present = fr::range(c.g, fr::dim(prompts, 1), fr::i32) >= padding,
                               .on_tokens = [](const fr::Tensor&) {}}),
           decoder.logits(prompts)});
    }
  }
  Case bert("bert");
  const Value ids = bert.input(integer({1, 3}, 0, 11), integer({3, 5}, 0, 11));
  bert.dump({examples::bert({R"({"type_vocab_size": 2, )" + common, "config"}, ids,
                            {.training = bert.training(), .present = ids > 2})
                 .hidden});
  Case vit("vit");
  vit.dump({examples::vit({R"({"image_size": 4, "patch_size": 2, )" + common, "config"},
                          vit.input(real({1, 4, 4, 3}), real({3, 4, 4, 3})))
                .hidden});
}

/// `body` applied `count` times, in a while loop.
Value repeated(const Value& count, const Value& x, const std::function<Value(const Value&)>& body,
               const fr::LoopOptions& options = {}) {
  return fr::while_loop([&](const Values& s) { return s[0] < count; },
                        [&](const Values& s) { return Values{s[0] + 1, body(s[1])}; },
                        Values{fr::zeros_like(count), x}, options)[1];
}

void dump_frames() {
  using Function = std::function<Values(const Value& x, const Value& n)>;
  const auto with_gradient = [](const Value& y, const Value& x) {
    return Values{y, fr::gradients(fr::sum(fr::sin(y)), {x})[0]};
  };
  const auto either = [](const Value& x, const Value& test) {
    return fr::cond(test, [&] { return fr::tanh(x) * x; }, [&] { return fr::cos(x); });
  };
  const std::map<std::string, Function> functions{
      {"while", [&](auto& x, auto& n) { return with_gradient(repeated(n, x, fr::tanh), x); }},
      {"nested",
       [&](auto& x, auto& n) {
         const auto inner = [&](const Value& y) { return repeated(n + 1, y + x, fr::sin); };
         return Values{repeated(n, x, inner)};
       }},
      {"nested-scans",
       [&](auto& x, auto& /*n*/) {
         const auto add = [](const Value& total, const Value& y) { return fr::sin(total + y); };
         const auto inner = [&](const Value& row) { return fr::scan(add, row, fr::sum(row)); };
         return with_gradient(fr::map_fn(inner, x), x);
       }},
      {"growing",
       [&](auto& x, auto& n) {
         const auto grow = [](const Value& y) { return fr::concat({y, y * 2}, 1); };
         return Values{repeated(n, x, grow, {.shapes = {std::nullopt, fr::Shape{-1, -1}}})};
       }},
      {"cond", [&](auto& x, auto& n) { return with_gradient(either(x, n > 0), x); }},
      {"cond-in-loop",
       [&](auto& x, auto& n) {
         return with_gradient(repeated(n, x, [&](auto& y) { return either(y, fr::sum(y) > 0); }),
                              x);
       }},
      {"cond-of-sizes",
       [&](auto& x, auto& n) {
         return Values{fr::cond(n > 0, [&] { return fr::transpose(x); }, [&] { return x; })};
       }},
      {"until",
       [&](auto& x, auto& n) {
         const auto step = [](const Values& s, const Values& rows) {
           return fr::Scanned{{s[0] + 1}, {rows[0] * 2}};
         };
         const auto until = [&](const Values& s) { return s[0] >= n - 1; };
         return fr::scan(step, {x}, {fr::zeros_like(n)}, {.until = until}).outputs;
       }},
      {"recompute",
       [&](auto& x, auto& n) {
         return with_gradient(repeated(n, x, fr::tanh, {.recompute = true}), x);
       }},
      {"test-values",
       [&](auto& x, auto& n) {
         Value doubled;
         const auto test = [&](const Value& y) {
           doubled = y * 2;
           return fr::max(doubled) < fr::cast(n * 20, fr::f32);
         };
         return Values{fr::while_loop(test, [&](const Value&) { return doubled + 1; }, fr::abs(x))};
       }},
      {"names", [&](auto& x, auto& n) { return Values{x, x, n, x.graph().constant({1, 2})}; }}};
  for (const auto& [name, function] : functions) {
    Case c("frames-" + name);
    const Value x = c.input(real({2, 3}), real({5, 3}));
    c.dump(function(x, c.number(0, 3)));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw fr::Error("usage: dump_exports FOLDER");
  folder = argv[1];
  for (const auto dump :
       {dump_frames, dump_recurrent, dump_transformers, dump_layers, dump_classifiers, dump_table})
    dump();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
