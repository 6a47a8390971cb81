// The benchmark workloads. One iteration is one f32 training step on random data: forward,
// backward, SGD with momentum, and the loss read back. `scalar_loop` is one run of its loop.
//
// They run on a GPU if there is one. FRESHET_DEVICE names another device, or several with commas to
// mirror over, and FRESHET_THREADS sets the number of threads. FRESHET_PASSES=none switches the
// passes off, and FRESHET_TRACE names a file for the trace of one step, whose summary is printed.
// FRESHET_TRAINING=literal builds with `true` instead of feeding that.
// `inception_v4_bf16` is meant for a GPU: it has a batch of 64, in bf16.
#include <benchmark/benchmark.h>
#include <sys/resource.h>

#include "examples/models/inception.h"
#include "examples/models/language_model.h"
#include "tests/benchmarks/own_models.h"
#include "tests/benchmarks/timing.h"

namespace {

using fr::nn::Training;

/// Draws `x` and `y` once, and feeds them to every step, with the flag that says that it trains.
template <class Loss>
void time_training(benchmark::State& state, const fr::Value& x, const fr::Value& y, Loss loss_of,
                   int batch_axis = 0) {
  fr::Graph& g = x.graph();
  const fr::Values inputs{g.input("x", x.dtype(), x.shape().with(batch_axis, -1)),
                          g.input("y", y.dtype(), y.shape().with(batch_axis, -1)),
                          g.input("training", fr::boolean, {})};
  const Training training =
      setting("FRESHET_TRAINING", "") == "literal" ? Training(true) : inputs[2];
  const fr::Value loss = loss_of(inputs[0], inputs[1], training);
  const fr::Op train = fr::Sgd({.learning_rate = 0.01, .momentum = 0.9}).minimize(loss);
  fr::Session session(g, session_options());
  time_step(state, session, session.prepare({loss}, inputs, {train}),
            session.run({x, y, g.constant(true)}));
}

void classifier(benchmark::State& state, examples::Classifier* model, const fr::Shape& images,
                std::int64_t classes, fr::DType dtype = fr::f32) {
  fr::Graph g;
  time_training(
      state, fr::random_normal(g, images), random_classes(g, {images[0]}, classes),
      [&](const fr::Value& x, const fr::Value& y, [[maybe_unused]] const Training& training) {
        const auto precision = fr::mixed_precision(g, dtype);
        return fr::mean(fr::nn::softmax_cross_entropy(model(x, classes, training, 0), y));
      });
}

void language_model(benchmark::State& state, const examples::LanguageModel& model,
                    std::int64_t steps, std::int64_t batch, fr::DType dtype = fr::f32) {
  fr::Graph g;
  time_training(
      state, random_classes(g, {steps, batch}, model.vocabulary),
      random_classes(g, {steps, batch}, model.vocabulary),
      [&](const fr::Value& x, const fr::Value& y, [[maybe_unused]] const Training& training) {
        const auto precision = fr::mixed_precision(g, dtype);
        return fr::mean(fr::nn::softmax_cross_entropy(
            model.predict(x, model.zero_state(g, fr::dim(x, 1))).output, y));
      },
      1);
}

void inception_small(benchmark::State& state) {
  classifier(state, examples::inception_small, {64, 28, 28, 1}, 10);
}
void inception_v4(benchmark::State& state) {
  classifier(state, examples::inception_v4, {4, 299, 299, 3}, 1000);
}
void inception_v4_bf16(benchmark::State& state) {
  if (fr::gpu_count() == 0) return state.SkipWithError("it needs a GPU");
  classifier(state, examples::inception_v4, {64, 299, 299, 3}, 1000, fr::bf16);
}
void lstm(benchmark::State& state) { language_model(state, {96, 64, 256}, 100, 32); }
void lstm_bf16(benchmark::State& state) { language_model(state, {96, 64, 256}, 100, 32, fr::bf16); }
void lstm_small(benchmark::State& state) { language_model(state, {96, 16, 32}, 200, 8); }

void own_gru(benchmark::State& state) {
  fr::Graph g;
  time_training(
      state, fr::random_normal(g, {100, 32, 64}), fr::random_normal(g, {100, 32, 128}),
      [](const fr::Value& x, const fr::Value& y, [[maybe_unused]] const Training& training) {
        return fr::mean(fr::square(own::gru(x, 128) - y));
      },
      1);
}

void own_resnet(benchmark::State& state) {
  fr::Graph g;
  time_training(
      state, fr::random_normal(g, {32, 32, 32, 3}), random_classes(g, {32}, 10),
      [](const fr::Value& x, const fr::Value& y, [[maybe_unused]] const Training& training) {
        return fr::mean(fr::nn::softmax_cross_entropy(own::resnet(x, 32, 3, 10, training), y));
      });
}

/// Feeds each length from half of `steps` to one and a half times that, in turn with `steps`
/// itself. The ratios are of the time per token: where the length is new, and where it has been
/// seen.
void varying_lengths(benchmark::State& state, const examples::LanguageModel& model,
                     std::int64_t steps, std::int64_t batch) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::i32, {-1, -1}, {.split_axis = 1});
  const fr::Value y = g.input("y", fr::i32, {-1, -1}, {.split_axis = 1});
  const fr::Value loss = fr::mean(fr::nn::softmax_cross_entropy(
      model.predict(x, model.zero_state(g, fr::dim(x, 1))).output, y));
  const fr::Op train = fr::Sgd({.learning_rate = 0.01, .momentum = 0.9}).minimize(loss);
  fr::Session session(g, session_options());
  const fr::Tensor tokens =
      session.run({random_classes(g, {2 * steps, batch}, model.vocabulary)})[0];
  const fr::Step step = session.prepare({loss}, {x, y}, {train});
  const auto per_token = [&](std::int64_t length) {
    return seconds_of([&] { step({tokens.rows(0, length), tokens.rows(1, length + 1)}); }) /
           static_cast<double>(length);
  };
  const auto round = [&] {
    std::vector<double> ratios;
    for (std::int64_t i = 0; i < steps; ++i)
      ratios.push_back(per_token((steps / 2) + (i * 37 % steps)) / per_token(steps));
    return median(ratios);
  };
  per_token(steps);
  state.counters["new_length_ratio"] = round();
  while (state.KeepRunning()) state.counters["seen_length_ratio"] = round();
}
void lstm_lengths(benchmark::State& state) { varying_lengths(state, {96, 64, 256}, 100, 32); }
void lstm_small_lengths(benchmark::State& state) { varying_lengths(state, {96, 16, 32}, 200, 8); }

/// A deep and narrow model, fed another of 1,000 batch sizes in each step.
void batch_sizes(benchmark::State& state) {
  fr::Graph g;
  const fr::Values inputs{g.input("x", fr::f32, {-1, 8}), g.input("training", fr::boolean, {})};
  fr::Value h = inputs[0];
  for (int i = 0; i < 100; ++i) h = fr::relu(fr::nn::batch_norm(fr::nn::dense(h, 8), inputs[1]));
  const fr::Value loss = fr::mean(fr::square(h));
  const fr::Op train = fr::Sgd({.learning_rate = 0.01, .momentum = 0.9}).minimize(loss);
  fr::Session session(g, session_options());
  const fr::Tensor rows = session.run({fr::random_normal(g, {1000, 8})})[0];
  const fr::Step step = session.prepare({loss}, inputs, {train});
  std::vector<double> ratios;
  for (std::int64_t i = 0; state.KeepRunning(); ++i) {
    const auto run = [&] { step({rows.rows(0, 1 + (i * 37 % 1000)), true}); };
    const double first = seconds_of(run);
    ratios.push_back(first / seconds_of(run));
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  state.counters["new_size_ratio"] = median(ratios);
  state.counters["plans"] = static_cast<double>(session.plans_made());
  state.counters["process_mb"] = static_cast<double>(usage.ru_maxrss) / 1024;
}

void mlp_bn(benchmark::State& state) {
  fr::Graph g;
  const fr::Value angles = fr::random_uniform(g, {10, 1}) * 6.28;
  time_training(
      state, angles, fr::sin(angles),
      [](const fr::Value& x, const fr::Value& y, [[maybe_unused]] const Training& training) {
        const fr::Value h =
            fr::nn::batch_norm(fr::tanh(fr::nn::dense(x, 20)), training, {.epsilon = 1e-5});
        return fr::mean(fr::square(fr::nn::dense(fr::tanh(fr::nn::dense(h, 20)), 1) - y));
      });
}

void scalar_loop(benchmark::State& state) {
  fr::Graph g;
  const fr::Value count = g.input("count", fr::i32, {});
  const fr::Value a = g.input("a", fr::f32, {});
  const auto [done, result] = fr::while_loop(
      [&](const fr::Value& i, const fr::Value&) { return i < count; },
      [&](const fr::Value& i, const fr::Value& y) { return std::tuple{i + 1, (y * a) + 1}; },
      std::tuple{g.constant(0), g.constant(0.0F)});
  fr::Session session(g, session_options());
  time_step(state, session, session.prepare({result}, {count, a}), {100'000, 0.5F});
}

/// Builds, differentiates, plans and runs a chain of nodes, and frees it.
void long_chain(benchmark::State& state) {
  while (state.KeepRunning()) {
    fr::Graph g;
    const fr::Value x = g.input("x", fr::f32, {});
    fr::Value y = x;
    for (std::int64_t i = 0; i < state.range(0); ++i) y = fr::tanh(y);
    benchmark::DoNotOptimize(
        fr::Session(g, session_options()).run(fr::gradients(y, {x}), {{x, 1.0F}}));
  }
}

BENCHMARK(inception_small)->Apply(in_real_time);
BENCHMARK(inception_v4)->Apply(in_real_time);
BENCHMARK(inception_v4_bf16)->Apply(in_real_time);
BENCHMARK(lstm)->Apply(in_real_time);
BENCHMARK(lstm_bf16)->Apply(in_real_time);
BENCHMARK(lstm_small)->Apply(in_real_time);
BENCHMARK(lstm_lengths)->Iterations(1)->Apply(in_real_time);
BENCHMARK(lstm_small_lengths)->Iterations(1)->Apply(in_real_time);
BENCHMARK(batch_sizes)->Iterations(2000)->Apply(in_real_time);
BENCHMARK(own_gru)->Apply(in_real_time);
BENCHMARK(own_resnet)->Apply(in_real_time);
BENCHMARK(mlp_bn)->Apply(in_real_time);
BENCHMARK(scalar_loop)->Apply(in_real_time);
BENCHMARK(long_chain)->Arg(10'000)->Arg(100'000)->Arg(1'000'000)->Apply(in_real_time);

}  // namespace

BENCHMARK_MAIN();
