// Attention's kernels against its definition: dropout, padding that is not finite, and memory.
#include <algorithm>
#include <cmath>
#include <limits>

#include "tests/support.h"

namespace {

const fr::SessionOptions kDefinition{.threads = 1, .decompose = true};

TEST(Attention, DropsTheSameWeightsEverywhere) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, -1, 8});
  const fr::Value training = g.input("training", fr::boolean, {});
  const fr::Value y = fr::nn::multi_head_attention(
      x, {.heads = 4,
          .key_heads = 2,
          .attention = {.causal = true, .dropout = 0.4, .training = training}});
  const fr::Values fetches{y, fr::gradients(fr::sum(fr::sin(y)), {x})[0]};
  const fr::Tensor batch = noise({3, 110, 8});
  const fr::testing::Case run{fetches, {{x, batch}, {training, true}}};
  EXPECT_TRUE(holds(fr::testing::check_same(run, {.threads = 3}, kDefinition)));
  EXPECT_TRUE(holds(fr::testing::check_same(run, {.strategy = replicas(2)}, kDefinition)));
  EXPECT_FALSE(
      near(evaluate(y, run.feeds), numbers(evaluate(y, {{x, batch}, {training, false}})), 0.1));
  EXPECT_EQ(g.variables("attention/k_proj")[0].shape(), fr::Shape({8, 4}));
}

TEST(Attention, OneQueryMeetsEachRowOfAMaskAndScoresMayPassF16) {
  for (const fr::SessionOptions& options : {fr::SessionOptions(), kDefinition}) {
    fr::Graph g;
    const fr::Value values = fr::cast(g.constant(column({2, 4})), fr::f16);
    const fr::Value y =
        fr::nn::attention(fr::full(g, {1, 4}, 300, fr::f16), fr::full(g, {2, 4}, 300, fr::f16),
                          values, {.mask = fr::tril(fr::ones(g, {2, 2}, fr::boolean))});
    EXPECT_TRUE(near(fr::Session(g, options).run({y})[0], {2, 3}));
  }
}

TEST(Attention, DropoutKeepsTheMean) {
  fr::Graph g;
  const fr::Value ones = fr::ones(g, {200, 2});
  const fr::Value y = fr::nn::attention(ones, ones, ones, {.dropout = 0.2});
  EXPECT_TRUE(near(evaluate(fr::mean(y)), {1}, 0.01));
  // That of the mean of 200 draws, each 0 or 1.25.
  EXPECT_TRUE(near(evaluate(fr::sqrt(fr::variance(y))), {0.5 / std::sqrt(200)}, 0.006));
}

TEST(Attention, WhatIsNotSeenMayHoldAnything) {
  for (const std::int64_t count : {2, 130}) {
    for (const fr::SessionOptions& options : {fr::SessionOptions(), kDefinition}) {
      const auto results = [&](double filler) {
        fr::Graph g;
        const fr::Value is_real = fr::expand_dims(fr::range(g, count) < count - 1, 1);
        const fr::Value x = fr::select(is_real, g.constant(noise({count, 5})), filler);
        const fr::Value y = fr::slice(fr::nn::attention(x, x, x, {.causal = true}), 0, {0, -1});
        return fr::Session(g, options)
            .run({fr::concat({y, fr::gradients(fr::sum(fr::sin(y)), {x})[0]}, 0)})[0];
      };
      const Numbers expected = numbers(results(0));
      // A GPU computes a product that has a NaN again, and adds in another order than cuBLAS.
      const double within = 1e-6 * (fr::gpu_count() > 0 ? std::ranges::max(expected) : 1);
      EXPECT_TRUE(near(results(std::nan("")), expected, within));
      EXPECT_TRUE(near(results(std::numeric_limits<double>::infinity()), expected, within));
    }
  }
}

TEST(Attention, WhatIsSeenPassesOnItsNan) {
  fr::Graph g;
  const fr::Value ones = fr::ones(g, {4, 2});
  const fr::Value odd =
      g.constant(fr::Tensor({1.0F, 1.0F, 1.0F, 1.0F, NAN, 1.0F, 1.0F, 1.0F}, {4, 2}));
  EXPECT_TRUE(near(evaluate(fr::nn::attention(ones, ones, odd, {.causal = true})),
                   {1, 1, 1, 1, NAN, 1, NAN, 1}));
  EXPECT_TRUE(near(evaluate(fr::nn::attention(ones, odd, ones, {.causal = true})),
                   {1, 1, 1, 1, NAN, NAN, NAN, NAN}));
}

TEST(Attention, CpuKernelsStoreNoScores) {
  constexpr std::int64_t kCount = 1200;
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {kCount, 8});
  const fr::Value mask = g.input("mask", fr::boolean, {kCount, kCount});
  const fr::Value y = fr::nn::attention(x, x, x, {.mask = mask, .scale = 2});
  // Three documents packed into one row.
  const fr::Value documents = fr::range(g, kCount) / 400;
  const fr::testing::Case run{
      {y, fr::gradients(fr::sum(fr::sin(y)), {x})[0]},
      {{x, noise({kCount, 8})}, {mask, evaluate(fr::expand_dims(documents, 1) == documents)}}};
  EXPECT_TRUE(holds(fr::testing::check_same(run, {.threads = 4}, kDefinition)));
  fr::Session session(g, {.device = "cpu:0", .threads = 2});
  session.run(run.fetches, run.feeds);
  EXPECT_LT(session.memory().peak, kCount * kCount);
}

TEST(Attention, CpuProductsOfHeadsCopyNothing) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, 5, 3, 4});
  const fr::Value heads = fr::transpose(x, {0, 2, 1, 3});
  const fr::Value y = fr::transpose(
      fr::matmul(fr::matmul(heads, fr::transpose(x, {0, 2, 3, 1})), heads), {0, 2, 1, 3});
  const fr::Trace trace;
  fr::Session(g, {.device = "cpu:0", .trace = trace}).run({y}, {{x, noise({2, 5, 3, 4})}});
  EXPECT_EQ(trace.totals().size(), 1) << trace.summary();
  EXPECT_EQ(trace.totals()[0].op, "strided_matmul");
}

}  // namespace
