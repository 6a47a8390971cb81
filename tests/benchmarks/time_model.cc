// Times an ONNX model for compare.py, with freshet_bench's variables for threads and a trace.
//
//   time_model MODEL DATA infer|sgd|adamw f32|bf16 SECONDS [RESULTS]
//   time_model peak f32|bf16
//
// DATA has the input "x", and to train the classes "y". RESULTS gets the output, or the first two
// losses. It prints the median milliseconds, or the GFLOP/s of products within the first-level
// cache.
#include <freshet/onnx.h>

#include <iostream>
#include <thread>

#include "ops/cpu/products/gemm.h"
#include "tests/benchmarks/timing.h"

namespace {

double peak(bool is_bf16, int threads) {
  constexpr std::int64_t kDepth = 192;
  constexpr int kRepeats = 100'000;
  const fr::internal::cpu::Gemm gemm = fr::internal::cpu::gemm();
  const bool is_paired = is_bf16 && gemm.has_pairs;
  const auto repeat = [&] {
    const fr::Tensor zeros(fr::f32, {kDepth, gemm.panel});
    fr::Tensor out(fr::f32, {gemm.rows, gemm.panel});
    const float* operand = zeros.data<float>().data();
    for (int i = 0; i < kRepeats; ++i) {
      gemm.multiply_dense({{operand, kDepth, 1},
                           {operand, gemm.panel, 0},
                           out.mutable_data<float>().data(),
                           gemm.panel,
                           gemm.rows,
                           kDepth,
                           gemm.panel,
                           false,
                           is_paired});
    }
  };
  double best = 1e9;
  for (int round = 0; round < 10; ++round) {
    best = std::min(best, seconds_of([&] {
                      std::vector<std::jthread> all(threads);
                      for (std::jthread& each : all) each = std::jthread(repeat);
                    }));
  }
  return (is_paired ? 4e-9 : 2e-9) * threads * kRepeats *
         static_cast<double>(gemm.rows * gemm.panel * kDepth) / best;
}

double time_model(const std::vector<std::string>& arguments) {
  const std::string& mode = arguments.at(2);
  std::map<std::string, fr::Tensor> data = fr::read_safetensors(arguments.at(1)).tensors;
  fr::Graph g;
  const auto precision = fr::mixed_precision(g, arguments.at(3) == "bf16" ? fr::bf16 : fr::f32);
  const fr::Values inputs{g.input("x", data["x"].dtype(), data["x"].shape()),
                          g.input("y", data["y"].dtype(), data["y"].shape()),
                          g.input("training", fr::boolean, {})};
  fr::Value result =
      fr::import_onnx(g, arguments[0], {.inputs = {{"x", inputs[0]}}, .training = inputs[2]})
          .outputs[0]
          .second;
  fr::Ops targets;
  if (mode != "infer") {
    result = fr::nn::mean_softmax_cross_entropy(
        result.rank() == 4 ? fr::transpose(result, {0, 2, 3, 1}) : result, inputs[1]);
    targets = {mode == "adamw"
                   ? fr::AdamW().minimize(result)
                   : fr::Sgd({.learning_rate = 0.01, .momentum = 0.9}).minimize(result)};
  }
  fr::Session session(g, session_options());
  const fr::Step step = session.prepare({result}, inputs, targets);
  const std::vector<fr::Tensor> feeds{data["x"], data["y"], mode != "infer"};
  const fr::TensorFile results{
      {{"first", step(feeds)[0].to(fr::f32)}, {"second", step(feeds)[0].to(fr::f32)}}, {}};
  if (arguments.size() > 5) fr::write_safetensors(arguments[5], results);

  step(feeds);
  std::vector<double> times;
  for (double total = 0; times.size() < 3 || total < std::stod(arguments.at(4));)
    total += times.emplace_back(seconds_of([&] { step(feeds); }));
  trace_if_asked([&](const fr::RunOptions& options) { step(feeds, options); });
  return 1e3 * median(times);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const fr::Graph g;
  std::cout << (arguments.at(0) == "peak"
                    ? peak(arguments.at(1) == "bf16", fr::Session(g, session_options()).threads())
                    : time_model(arguments))
            << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
