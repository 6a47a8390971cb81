// Optimizers, clipping and schedules.
#include "tests/support.h"

namespace {

/// w after five steps on the sum of [1, 2, 3] · sin(w) + w², from [1, -2, 0.5].
fr::Tensor after_five_steps(fr::Optimizer optimizer) {
  fr::Graph g;
  const fr::Variable w = g.variable("w", {3}, fr::Tensor(Numbers{1, -2, 0.5}), {.dtype = fr::f64});
  const fr::Op train =
      optimizer.minimize(fr::sum((fr::sin(w) * g.constant(Numbers{1, 2, 3})) + (w * w)));
  fr::Session session(g);
  for (int i = 0; i < 5; ++i) session.run({}, {}, {train});
  EXPECT_TRUE(near(session.get(fr::global_step(g)), {5}));
  return session.get(w);
}

// The expected values are those of PyTorch 2.10's optimizers in f64.
TEST(Optimizers, TakeTheSameStepsAsPyTorch) {
  const std::vector<std::pair<fr::Optimizer, Numbers>> cases{
      {fr::Sgd({.learning_rate = 0.1}), {0.0383424274, -0.8685707557, -0.7443938025}},
      {fr::Sgd({.learning_rate = 0.1, .momentum = 0.9, .weight_decay = 0.01}),
       {-1.2149150321, 0.4507058447, -1.8113243838}},
      {fr::Sgd({.learning_rate = 0.1, .momentum = 0.9, .nesterov = true}),
       {-0.9880185825, -0.2966742459, -1.1433645990}},
      {fr::Sgd({.learning_rate = 0.1, .clip_norm = 5}),
       {0.0766937864, -0.8899479665, -0.7141845515}},
      {fr::Adam({.learning_rate = 0.1, .epsilon = 0.01, .weight_decay = 0.1}),
       {0.5050281505, -1.5066925880, 0.0029590377}},
      {fr::AdamW({.learning_rate = 0.1, .beta1 = 0.8, .beta2 = 0.99, .weight_decay = 0.1}),
       {0.4667490316, -1.4242362278, -0.0117228199}},
      {fr::RmsProp({.learning_rate = 0.1}), {0.0656875450, -1.1412331223, -0.4622509044}},
      {fr::RmsProp({.learning_rate = 0.1, .decay = 0.8, .momentum = 0.5, .epsilon = 0.01}),
       {-0.1547033462, -0.9301076060, -0.6861277704}}};
  for (const auto& [optimizer, expected] : cases)
    EXPECT_TRUE(near(after_five_steps(optimizer), expected, 1e-9));
}

TEST(Optimizers, SchedulesFollowTheirOwnOptimizersSteps) {
  const auto rates = [](const fr::LearningRate& schedule) {
    fr::Graph g;
    const fr::Variable w = g.variable("w", {}, fr::init::zeros(), {.dtype = fr::f64});
    const fr::Value before = w.read();
    const fr::Op train = fr::Sgd({.learning_rate = schedule}).minimize(w);
    const fr::Value moved = before - w;
    const fr::Op other = fr::Sgd({.learning_rate = schedule}).minimize(w);
    fr::Session session(g);
    Numbers taken(5);
    for (double& rate : taken) {
      session.run({}, {}, {other});
      rate = session.run({moved}, {}, {train})[0].item<double>();
    }
    return fr::Tensor(taken);
  };
  EXPECT_TRUE(near(rates(fr::schedule::cosine(1, 3, 0.2)), {1, 0.8, 0.4, 0.2, 0.2}));
  EXPECT_TRUE(near(rates(fr::schedule::exponential(1, 0.25, 2)), {1, 0.5, 0.25, 0.125, 0.0625}));
  EXPECT_TRUE(near(rates(fr::schedule::exponential(1, 0.25, 2, true)), {1, 1, 0.25, 0.25, 0.0625}));
  EXPECT_TRUE(near(rates(fr::schedule::piecewise({1, 3}, {1, 2, 3})), {1, 2, 2, 3, 3}));
  EXPECT_TRUE(near(rates(fr::schedule::warmup(2, fr::schedule::exponential(3, 0.5, 1))),
                   {1, 2, 3, 1.5, 0.75}));
  EXPECT_TRUE(near(rates([](const fr::Value& step) { return 1 / (step + 1); }),
                   {1, 0.5, 1.0 / 3, 0.25, 0.2}));
}

TEST(Optimizers, ClippingScalesAllAlikeAndLeavesZerosAlone) {
  fr::Graph g;
  const fr::Values values{g.constant(floats({3})), g.constant(floats({0, 4}))};
  EXPECT_TRUE(near(evaluate(fr::concat(fr::clip_by_global_norm(values, 1), 0)), {0.6, 0, 0.8}));
  EXPECT_TRUE(near(evaluate(fr::concat(fr::clip_by_global_norm(values, 6), 0)), {3, 0, 4}));
  EXPECT_TRUE(
      near(evaluate(fr::clip_by_global_norm({g.constant({3e25F, 4e25F})}, 1)[0]), {0.6, 0.8}));
  EXPECT_TRUE(near(evaluate(fr::clip_by_global_norm({fr::zeros(g, {2})}, 1)[0]), {0, 0}));
}

TEST(Optimizers, EachHasItsOwnSlotsAndLeavesUnusedVariablesAlone) {
  fr::Graph g;
  const fr::Variable w = g.variable("w", {}, fr::init::ones());
  g.variable("unused", {}, fr::init::ones());
  fr::Sgd first({.momentum = 0.9});
  first.minimize(w * 2);
  first.minimize(w * 3);
  fr::Sgd({.momentum = 0.9}).minimize(w * 4);
  std::vector<std::string> names;
  for (const fr::Variable& v : g.variables()) names.push_back(v.name());
  EXPECT_EQ(names, (std::vector<std::string>{"w", "unused", "global_step", "sgd/w/momentum",
                                             "sgd_1/w/momentum"}));
}

TEST(Optimizers, MisuseIsAnError) {
  fr::Graph g;
  const fr::Variable w = g.variable("w", {2}, fr::init::ones());
  EXPECT_TRUE(fails_with([&] { fr::Sgd().minimize(w); }, {"must be a float scalar, not f32[2]"}));
  EXPECT_TRUE(fails_with([&] { fr::Sgd().minimize(fr::sum(w), g.trainable_variables("typo")); },
                         {"no variables"}));
  EXPECT_TRUE(
      fails_with([&] { fr::Sgd().minimize(fr::sum(fr::stop_gradient(w))); }, {"has no gradient"}));
  EXPECT_TRUE(fails_with([&] { fr::Sgd().minimize(fr::sum(w), {w, w}); }, {"listed twice"}));
  EXPECT_TRUE(
      fails_with([&] { fr::Sgd().apply_gradients({{fr::sum(w), w}}); }, {"does not fit \"w\""}));
  EXPECT_TRUE(fails_with([] { return fr::Adam({.beta1 = 1}); }, {"Adam", "beta1"}));
  EXPECT_TRUE(fails_with([] { return fr::Sgd({.learning_rate = -1}); }, {"at least 0"}));
}

}  // namespace
