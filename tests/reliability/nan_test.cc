// Finding where a NaN comes from, and keeping it out of the variables.
#include <cmath>

#include "tests/reliability/model.h"

namespace {

TEST(Nans, TheOptionNamesTheNodeThatMadeOneAndNoneThatPassedItOn) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1});
  const fr::Variable w = g.variable("w", {}, 1);
  const int line = __LINE__ + 3;
  const fr::Value y = repeat(3, x * w, [&](const fr::Value& h) {
    const auto scope = g.scope("body");
    return fr::tanh(fr::sqrt(h) * 2) - 0.5;
  });
  const fr::Op train = fr::Sgd().minimize(fr::sum(y));
  for (const int count : {0, 3}) {
    fr::Session session(g, {.strategy = count > 0 ? replicas(count) : fr::Strategy(),
                            .threads = 4,
                            .task_grain = {},
                            .check_nans = true});
    const auto step = [&](float last) { session.run({}, {{x, floats({4, 4, last})}}, {train}); };
    // The first fails in the second iteration.
    EXPECT_TRUE(fails_with([&] { step(0.01F); },
                           {"sqrt in \"body\" (nan_test.cc:" + std::to_string(line), "first NaN"}));
    EXPECT_TRUE(fails_with([&] { step(NAN); }, {"input \"x\"", "first NaN"}));
    EXPECT_TRUE(near(session.get(w), {1}));
    step(4);
    session.set(w, NAN);
    EXPECT_TRUE(fails_with([&] { step(4); }, {"read of \"w\"", "first NaN"}));
  }
}

TEST(Nans, TheOptionFindsOneInAGradientAndIn16Bits) {
  fr::Graph g;
  const fr::Value x = g.constant(fr::Tensor({0.0F, 1.0F}, {1, 2}));
  const fr::Value scale = g.constant(fr::Tensor({1.0F, 0.0F}, {2, 1}));
  const fr::Value y = fr::sqrt(fr::matmul(x, scale));  // 0, with an infinite slope
  fr::Session session(g, {.check_nans = true});
  EXPECT_TRUE(near(session.run({y})[0], {0}));
  EXPECT_TRUE(fails_with([&] { session.run(fr::gradients(y, {x})); },
                         {"matmul", "first NaN, at element 1 of f32[1, 2]"}));
  const fr::Value half = fr::cast(x, fr::f16);
  EXPECT_TRUE(fails_with([&] { session.run({half / half}); }, {"divide", "element 0 of f16"}));
}

TEST(Nans, TheOptionLeavesAHealthyModelAlone) {
  const LoopyModel model;
  fr::Session checked(model.g, {.check_nans = true});
  fr::Session plain(model.g);
  for (const int rows : {7, 1, 2}) {
    const std::vector<fr::Tensor> batch = LoopyModel::batch(1, rows);
    EXPECT_TRUE(
        near(model.prepare(checked)(batch)[0], numbers(model.prepare(plain)(batch)[0]), 1e-4));
  }
}

TEST(Nans, ALossThatIsNotFiniteStopsTheTrainerBeforeItsStepCommits) {
  for (const float bad : {NAN, INFINITY}) {
    fr::Graph g;
    const fr::Value x = g.input("x", fr::f32, {-1});
    const fr::Variable w = g.variable("w", {}, 1);
    const fr::Value loss = fr::mean(x * w);
    const fr::Op train = fr::Sgd({.learning_rate = 0.25}).minimize(loss);
    fr::Session session(g, {.strategy = replicas(2)});
    fr::Trainer trainer(session, {.inputs = {x}, .loss = loss, .train = train});
    const auto batches = fr::data::Dataset::from_tensors({floats({1, 1, 2, 2, 3, bad})}).batch(2);
    EXPECT_TRUE(fails_with([&] { trainer.fit(batches); },
                           {"step 3 failed", "nan_test.cc", "not finite", "check_nans"}));
    EXPECT_TRUE(near(session.get(w), {0.25}));
    EXPECT_TRUE(near(session.get(fr::global_step(g)), {2}));
  }
}

}  // namespace
