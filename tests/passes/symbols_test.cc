// One plan for many shapes. What it gives must not depend on the shapes that came before.
#include <algorithm>
#include <thread>

#include "examples/models/language_model.h"
#include "tests/benchmarks/own_models.h"
#include "tests/support.h"

namespace {

using Tensors = std::vector<fr::Tensor>;

fr::Values with_gradients(const fr::Value& loss) {
  fr::Values fetches = fr::gradients(loss, loss.graph().trainable_variables());
  fetches.push_back(loss);
  return fetches;
}

/// Feeds each in turn to one session, and compares every third with a session of its own.
std::size_t plans_for(const fr::Values& fetches, const fr::Values& inputs,
                      const std::vector<Tensors>& feeds, int count) {
  const fr::SessionOptions options{.strategy = count > 1 ? replicas(count) : fr::Strategy(),
                                   .threads = 2,
                                   .deterministic = true};
  fr::Session session(inputs[0].graph(), options);
  const fr::Step step = session.prepare(fetches, inputs);
  for (std::size_t i = 0; i < feeds.size(); ++i) {
    const Tensors actual = step(feeds[i]);
    if (i % 3 != 2) continue;
    const Tensors expected =
        fr::Session(inputs[0].graph(), options).prepare(fetches, inputs)(feeds[i]);
    for (std::size_t k = 0; k < fetches.size(); ++k)
      EXPECT_TRUE(holds(fr::testing::check_close(actual[k], expected[k], 0)))
          << feeds[i][0].shape() << ", fetch " << k;
  }
  return session.plans_made();
}

fr::Tensor tokens(const fr::Shape& shape, int count) {
  Numbers values = numbers(noise(shape, fr::f64));
  for (double& value : values) value = (value + 1) / 2 * count;
  return fr::Tensor(values, shape).to(fr::i32);
}

class Symbols : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Replicas, Symbols, testing::Values(1, 2));

TEST_P(Symbols, ALanguageModelIsOptimizedOnceForAllLengthsAndBatches) {
  fr::Graph g;
  const examples::LanguageModel model{7, 5, 128};
  const fr::Value x = g.input("x", fr::i32, {-1, -1}, {.split_axis = 1});
  const fr::Value logits = model.predict(x, model.zero_state(g, fr::dim(x, 1))).output;
  const fr::Values fetches = with_gradients(fr::mean(fr::nn::softmax_cross_entropy(logits, x)));
  std::vector<Tensors> feeds;
  for (std::int64_t length = 41; length < 64; length += 2)
    feeds.push_back({tokens({length, length % 3 == 0 ? 40 : 36}, 7)});
  EXPECT_LE(plans_for(fetches, {x}, feeds, GetParam()),
            2);  // the logits' gradient is folded or not
  feeds.clear();
  for (const std::int64_t length : {3, 0, 1, 2, 5, 7, 9}) {
    for (const std::int64_t batch : {9, 1, 2, 7, 17}) feeds.push_back({tokens({length, batch}, 7)});
  }
  plans_for(fetches, {x}, feeds, GetParam());
}

TEST_P(Symbols, AResidualNetworkTakesOtherBatchesAndImages) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, -1, -1, 3});
  const fr::Values fetches = with_gradients(fr::mean(fr::square(own::resnet(x, 4, 2, 5))));
  std::vector<Tensors> feeds;
  for (const std::int64_t batch : {12, 14, 22, 24, 26, 28})
    feeds.push_back({noise({batch, 18, batch > 20 ? 19 : 20, 3})});
  EXPECT_LE(plans_for(fetches, {x}, feeds, GetParam()), 3);
}

TEST_P(Symbols, SizesMayBeComputedFromFedOnes) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, -1});
  const fr::Value n = fr::dim(x, 1);
  const fr::Value padded = fr::pad(fr::slice(x, 1, {n / 2}), {{0, 0}, {n % 3 + 2, 0}});
  const fr::Value all =
      fr::reshape(padded, {fr::dim(x, 0) * fr::dim(padded, 1)}) * fr::cast(n, fr::f32);
  const fr::Values fetches{all, fr::gradients(fr::sum(fr::square(all)), {x})[0]};
  std::vector<Tensors> feeds;
  for (std::int64_t columns = 20; columns < 50; ++columns) feeds.push_back({noise({62, columns})});
  plans_for(fetches, {x}, feeds, GetParam());
}

TEST_P(Symbols, LearnedPositionsAndNestedLoopsNeedNoNewPlans) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, -1, 6});
  const fr::Value count = g.input("count", fr::i32, {});
  const fr::Value h = x + fr::nn::embedding(fr::range(g, fr::dim(x, 1)), 100, 6);
  const auto cell = [](const fr::Value& state, const fr::Value& row) {
    return fr::tanh(fr::nn::dense(row, 6) + state);
  };
  const fr::Value rows =
      fr::slice(fr::transpose(fr::nn::attention(h, h, h), {1, 0, 2}), 0, {0, count});
  const fr::Value y = fr::scan(cell, rows, fr::zeros(g, {fr::dim(x, 0), 6}));
  std::vector<Tensors> feeds;
  for (std::int64_t length = 23; length < 34; length += 2)
    feeds.push_back({noise({length + 97, length, 6}), 5});
  EXPECT_EQ(plans_for(with_gradients(fr::mean(fr::square(y))), {x, count}, feeds, GetParam()), 1);
}

TEST_P(Symbols, UpdatesInPlaceReadTheRowsOfThisShape) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, 2}, {.split_axis = fr::InputOptions::kNone});
  const fr::Variable total = g.variable("total", {1, 2}, 0.0F);
  const fr::Op add = total.assign_add(fr::slice(x, 0, {-1}) * 2);
  fr::Session session(g, {.strategy = GetParam() > 1 ? replicas(GetParam()) : fr::Strategy()});
  double expected = 0;
  for (const std::int64_t rows : {20, 30, 12}) {
    const fr::Tensor fed = noise({rows, 2});
    session.run({}, {{x, fed}}, {add});
    EXPECT_NEAR(numbers(session.get(total))[1], expected += 2 * numbers(fed).back(), 1e-6);
  }
  EXPECT_EQ(session.plans_made(), 1);
}

TEST(Symbols, AnArrayThatWasSmallAtFirstIsNotKeptOnceItIsLarge) {
  fr::Graph g;
  const fr::Value a = g.input("a", fr::f32, {-1});
  const fr::Value b = g.input("b", fr::f32, {-1});
  fr::Value y = b;
  for (int i = 0; i < 20; ++i) y = fr::softmax(y);
  const fr::Value other = -a;
  fr::Session session(g);
  for (const std::int64_t size : {200, 1'000'000})
    session.run({other, y}, {{a, noise({300})}, {b, noise({size})}});
  EXPECT_LT(session.memory().peak, 20 << 20);
}

TEST(Symbols, SizesThatDoNotFitFailAsInANewSession) {
  fr::Graph g;
  const fr::Value a = g.input("a", fr::f32, {-1});
  const fr::Value b = g.input("b", fr::f32, {-1});
  const fr::Value y = fr::reshape(a + b, {-1, 4});
  fr::Session session(g);
  const fr::Step step = session.prepare({y}, {a, b});
  EXPECT_EQ(step({noise({12}), noise({12})})[0].shape(), fr::Shape({3, 4}));
  EXPECT_TRUE(
      fails_with([&] { step({noise({20}), noise({24})}); }, {"cannot broadcast [20] with [24]"}));
  EXPECT_TRUE(fails_with([&] { step({noise({22}), noise({22})}); }, {"cannot reshape [22]"}));
  EXPECT_TRUE(near(step({floats({1, 2, 3, 4, 5, 6, 7, 8}), floats({10})})[0],
                   {11, 12, 13, 14, 15, 16, 17, 18}));
  const std::size_t plans = session.plans_made();
  EXPECT_EQ(step({noise({20}), noise({20})})[0].shape(), fr::Shape({5, 4}));
  EXPECT_EQ(session.plans_made(), plans);
}

TEST(Symbols, ThreadsBindOnePlanAtOnce) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1});
  fr::Session session(g);
  const fr::Step step = session.prepare({fr::sum((x * 0) + fr::dim(x, 0, fr::f32))}, {x});
  std::vector<std::jthread> threads;
  for (int first = 2; first < 6; ++first) {
    threads.emplace_back([&, first] {
      for (int size = first; size < 300; size += 3)
        EXPECT_EQ(step({noise({size})})[0].item<int>(), size * size);
    });
  }
}

TEST(Planning, HeedsTheDeadlineAndCancellation) {
  fr::Graph g;
  const fr::Cancellation cancellation;
  int calls = 0;
  const fr::Primitive cancels{.name = "cancels",
                              .infer =
                                  [&](const fr::Signature& s) {
                                    if (s.shape(0).known() && ++calls == 1) cancellation.cancel();
                                    if (s.shape(0).known())
                                      std::this_thread::sleep_for(std::chrono::milliseconds(2));
                                    return s.inputs;
                                  },
                              .cpu = [](const fr::Signature&) -> fr::Kernel {
                                return [](const fr::KernelContext& c) { *c.output<float>(0) = 1; };
                              }};
  const fr::Value x = g.input("x", fr::f32, {-1});
  fr::Value y = x;
  for (int i = 0; i < 50; ++i) y = fr::apply(cancels, {y})[0];
  for (const fr::Strategy& strategy : {fr::Strategy(), replicas(2)}) {
    fr::Session session(g, {.strategy = strategy});
    const auto run = [&](const fr::RunOptions& options) {
      session.run({y}, {{x, floats({1})}}, {}, options);
    };
    calls = 0;
    EXPECT_TRUE(fails_with([&] { run({.cancellation = cancellation}); }, {"cancelled", "planned"}));
    EXPECT_TRUE(fails_with([&] { run({.timeout = std::chrono::milliseconds(10)}); },
                           {"deadline", "planned"}));
    EXPECT_LE(calls, 7);
    EXPECT_NO_THROW(run({}));
  }
}

TEST(CpuPlanText, ShowsEachPassThatChangesTheGraph) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, 8});
  fr::Session session(g, {.device = "cpu"});
  const fr::Value first = fr::exp(x);
  const std::string text =
      session.prepare({fr::relu(first + fr::exp(x))}, {x}).plan_text({noise({5, 8})});
  EXPECT_EQ(text, R"(== as built
%0 = input {name="x", split_axis=0} : f32[?, 8]
%1 = exp(%0) : f32[?, 8]
%2 = exp(%0) : f32[?, 8]
%3 = add(%1, %2) : f32[?, 8]
%4 = relu(%3) : f32[?, 8]
fetch %4
== simplify, n0 = 5
%0 = input {name="x", split_axis=0} : f32[n0, 8]
%1 = exp(%0) : f32[n0, 8]
%2 = add(%1, %1) : f32[n0, 8]
%3 = relu(%2) : f32[n0, 8]
fetch %3
== batch_products: no change
== small_tables: no change
== scalar_loops: no change
== cpu: winograd: no change
== cpu: split_rows: no change
== cpu: pack_weights: no change
== cpu: strided_products: no change
== cpu: epilogues: no change
== cpu: keep_settled: no change
== cpu: bands: no change
== cpu: rematerialize: no change
== cpu: moments: no change
== cpu: fuse, n0 = 5
%0 = input {name="x", split_axis=0} : f32[n0, 8]
%4 = fused(%0) {exp, add, relu} : f32[n0, 8]
fetch %4
)");
  EXPECT_EQ(session.plans_made(), 0);
}

}  // namespace
