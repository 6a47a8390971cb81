// The workloads of transformers and large tables. Weights are random.
#include <fmt/format.h>

#include "examples/models/transformers.h"
#include "tests/benchmarks/timing.h"

namespace {

examples::Decoder gpt(int layers, int width, int heads, int words, std::int64_t positions) {
  return examples::Decoder(
      {fmt::format(
           R"({{"model_type": "gpt2", "n_layer": {}, "n_embd": {}, "n_head": {}, "vocab_size": {}, "n_positions": {}}})",
           layers, width, heads, words, positions),
       "the benchmark"});
}

/// With AdamW, and no dropout.
void time_gpt(benchmark::State& state, const examples::Decoder& model, std::int64_t batch,
              fr::DType dtype = fr::f32) {
  fr::Graph g;
  const auto precision = fr::mixed_precision(g, dtype);
  const fr::Values inputs{g.input("x", fr::i32, {-1, model.context}),
                          g.input("y", fr::i32, {-1, model.context})};
  const fr::Value loss = fr::nn::mean_softmax_cross_entropy(model.logits(inputs[0]), inputs[1]);
  const fr::Op train = fr::AdamW().minimize(loss);
  const auto tokens = [&] { return random_classes(g, {batch, model.context}, model.vocabulary); };
  fr::Session session(g, session_options());
  time_step(state, session, session.prepare({loss}, inputs, {train}),
            session.run({tokens(), tokens()}));
}
void gpt_step(benchmark::State& state) { time_gpt(state, gpt(4, 384, 6, 4096, 128), 8); }
void gpt_step_bf16(benchmark::State& state) {
  time_gpt(state, gpt(4, 384, 6, 4096, 128), 8, fr::bf16);
}
void gpt_long(benchmark::State& state) { time_gpt(state, gpt(2, 256, 4, 4096, 2048), 1); }

/// 64 greedy tokens after a prompt of 8, with the shapes of distilgpt2.
void time_generation(benchmark::State& state, std::int64_t batch, fr::DType dtype = fr::f32) {
  const examples::Decoder model = gpt(6, 768, 12, 50257, 1024);
  fr::Graph g;
  const auto precision = fr::mixed_precision(g, dtype);
  const fr::Value prompts = g.input("prompts", fr::i32, {-1, -1});
  const fr::Value tokens =
      examples::generate(model, prompts, {.tokens = 64, .sampling = {.temperature = 0}});
  fr::Session session(g, session_options());
  time_step(state, session, session.prepare({fr::sum(tokens)}, {prompts}),
            session.run({random_classes(g, {batch, 8}, model.vocabulary)}));
}
void generate_1(benchmark::State& state) { time_generation(state, 1); }
void generate_1_bf16(benchmark::State& state) { time_generation(state, 1, fr::bf16); }
void generate_8(benchmark::State& state) { time_generation(state, 8); }

/// Plain SGD on the squares of 8,192 rows of a table of 1,000,000 by 32.
void sparse_sgd(benchmark::State& state) {
  constexpr std::int64_t kRows = 1'000'000;
  fr::Graph g;
  const fr::Value ids = g.input("ids", fr::i32, {-1});
  const fr::Value loss = fr::mean(fr::square(fr::nn::embedding(ids, kRows, 32)));
  const fr::Op train = fr::Sgd().minimize(loss);
  fr::Session session(g, session_options());
  time_step(state, session, session.prepare({loss}, {ids}, {train}),
            session.run({random_classes(g, {8192}, kRows)}));
}

BENCHMARK(gpt_step)->Apply(in_real_time);
BENCHMARK(gpt_step_bf16)->Apply(in_real_time);
BENCHMARK(gpt_long)->Apply(in_real_time);
BENCHMARK(generate_1)->Apply(in_real_time);
BENCHMARK(generate_1_bf16)->Apply(in_real_time);
BENCHMARK(generate_8)->Apply(in_real_time);
BENCHMARK(sparse_sgd)->Apply(in_real_time);

}  // namespace
