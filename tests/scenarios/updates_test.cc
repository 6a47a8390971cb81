// Training under the update ops.
#include "tests/scenarios/scenario.h"

namespace {

enum class Form : std::uint8_t { under_dependency, compute_and_apply, on_the_loss, grouped, plain };

fr::Op training_step(Form form, fr::Graph& g, const fr::Value& loss,
                     const fr::Variables& variables) {
  fr::Sgd optimizer({.learning_rate = 0.1, .momentum = 0.5});
  if (form == Form::plain) return optimizer.minimize(loss, variables);
  if (form == Form::on_the_loss)
    return optimizer.minimize(fr::with_dependencies(g.updates(), loss), variables);
  if (form == Form::grouped)
    return fr::group({optimizer.minimize(loss, variables), fr::group(g.updates())});
  const auto after = g.control_dependencies(g.updates());
  if (form == Form::under_dependency) return optimizer.minimize(loss, variables);
  const fr::Gradients gradients = fr::Optimizer::compute_gradients(loss, variables);
  return optimizer.apply_gradients(gradients);
}

constexpr std::array kForms{Form::under_dependency, Form::compute_and_apply, Form::on_the_loss,
                            Form::grouped, Form::plain};

TEST_P(Scenario, EveryWayToAskForUpdatesTrainsManyNormsAlike) {
  std::vector<Numbers> first;
  for (const Form form : kForms) {
    g = fr::Graph();
    const fr::Value x = batch(noise({6, 3}));
    const fr::Value flag = g.input("flag", fr::boolean, {});
    const auto layer = [](const fr::Value& h) {
      return fr::tanh(fr::nn::batch_norm(fr::nn::dense(h, 3), true));
    };
    const auto either = [&](const fr::Value& h) {
      return fr::cond(flag, [&] { return layer(h); }, [&] { return layer(-h); });
    };
    fr::Value h = fr::nn::batch_norm(x, true, {.name = "first"});
    fr::Value loss = g.constant(0.0F);
    for (int block = 0; block < 8; ++block) {
      const auto scope = g.scope(block < 2 ? "fixed" : "trained");
      h = loop(2, either(layer(h)), [&](const fr::Value& v) { return either(layer(v)); });
      loss = loss + fr::mean(fr::square(h - x));
    }
    ASSERT_EQ(g.updates().size(), 49);
    const fr::Op train = training_step(form, g, loss, g.trainable_variables("trained"));
    fr::Session session = session_for(g);
    const fr::Tensor fixed = session.get(named("fixed/dense/kernel"));
    const fr::Tensor trained = session.get(named("trained/dense/kernel"));
    for (const bool side : {true, false})
      session.run({}, {{flag, side}}, {train}, {.timeout = std::chrono::minutes(5)});

    EXPECT_EQ(numbers(session.get(named("fixed/dense/kernel"))), numbers(fixed));
    EXPECT_NE(numbers(session.get(named("trained/dense/kernel"))), numbers(trained));
    EXPECT_TRUE(near(session.get(named("first/moving_mean")),
                     numbers(evaluate(fr::mean(x, 0) * 0.19))));  // once a step
    std::vector<Numbers> values;
    for (const fr::Variable& variable : g.variables())
      values.push_back(numbers(session.get(variable)));
    if (first.empty()) first = values;
    EXPECT_EQ(values, first) << "form " << static_cast<int>(form);
  }
}

TEST_P(Scenario, ANormInALoopTrainsUnderItsUpdates) {
  for (const Form form : kForms) {
    g = fr::Graph();
    const fr::Variable w = g.variable("w", {}, fr::init::constant(2));
    const fr::Value y = loop(3, batch(column({1, 2, 4})), [&](const fr::Value& v) {
      return fr::tanh(fr::nn::batch_norm(w * v, true, {.name = "norm"}));
    });
    const fr::Value loss = fr::mean(fr::square(y - batch(column({0, 1, 0}))));
    const fr::Values slopes = fr::gradients(loss, g.trainable_variables());
    const fr::Op train = training_step(form, g, loss, g.trainable_variables());
    fr::Session session = session_for(g);
    const std::vector<fr::Tensor> out =
        session.run({loss, slopes[0], slopes[1], slopes[2]}, {}, {train});
    EXPECT_TRUE(near(out[0], {1.023266}, kStated));
    EXPECT_TRUE(near(out[1], {0.000185}, 1e-6));
    EXPECT_TRUE(near(out[2], {0.747403}, kStated));
    EXPECT_TRUE(near(out[3], {-1.610105}, kStated));
    EXPECT_TRUE(near(statistics(session, "norm"), {0.354363, 2.032253}, kStated));
    EXPECT_TRUE(near(session.get(named("norm/beta")), {0.1610105}, kStated));
  }
}

TEST_P(Scenario, AStepInsideALoopUpdatesItsNormsWheneverItTrains) {
  const fr::Value done = loop(2, g.constant(0), [&](const fr::Value& unused) {
    fr::Sgd().minimize(fr::mean(fr::nn::batch_norm(batch(column({1, 3})), true, {.name = "norm"})));
    return unused;
  });
  fr::Session session = session_for(g);
  session.run({done});
  EXPECT_TRUE(near(session.get(named("norm/beta")), {-0.02}));
  EXPECT_TRUE(near(statistics(session, "norm"), {0.38, 1.19}));
}

TEST_P(Scenario, OpsWithNothingToDoStillWaitForTheirDependencies) {
  const fr::Variable calls = g.variable("calls", {}, 0);
  const fr::Value x = g.constant({1.0F, 2.0F});
  const auto after = g.control_dependencies({calls.assign_add(1)});
  fr::Session session = session_for(g);
  for (const fr::Value& same : {fr::cast(x, fr::f32), fr::transpose(x), fr::reshape(x, {2}),
                                fr::nn::dropout(x, 0), fr::nn::dropout(x, 0.5, false)}) {
    EXPECT_TRUE(near(session.run({same})[0], {1, 2}));
  }
  EXPECT_TRUE(near(session.get(calls), {5}));
}

TEST_P(Scenario, AnUpdateInAnUntakenBranchCancelsNothing) {
  const fr::Value flag = g.input("flag", fr::boolean, {});
  const fr::Variable w = g.variable("w", {}, fr::init::ones());
  const fr::Variable c = g.variable("c", {}, fr::init::zeros(), {.trainable = false});
  const fr::Op branch = fr::cond(flag, [&] { g.add_update(c.assign_add(1)); }, [] {});
  const auto after = g.control_dependencies(g.updates());
  const fr::Op train = fr::Sgd({.learning_rate = 0.1}).minimize(w * w);
  for (const bool taken : {true, false}) {
    fr::Session session = session_for(g);
    session.run({}, {{flag, taken}}, {branch});  // an update runs only on request
    session.run({}, {{flag, taken}}, {train});
    EXPECT_TRUE(near(session.get(w), {0.8}));
    EXPECT_TRUE(near(session.get(c), {taken ? 1.0 : 0.0}));
  }
}

TEST_P(Scenario, GradientsAccumulateAndAreAppliedInABranch) {
  const fr::Value x = g.input("x", fr::f32, {-1});
  const fr::Variable w = g.variable("w", {}, fr::init::constant(10));
  const fr::Variable total = g.variable("total", {}, fr::init::zeros(), {.trainable = false});
  const fr::Variable calls = g.variable("calls", {}, fr::init::zeros(), {.dtype = fr::i32});
  const fr::Value gathered = total.assign_add(fr::gradients(fr::mean(w * x), {w})[0]);
  const auto apply = [&] {
    return fr::group(
        {fr::Sgd({.learning_rate = 0.5}).apply_gradients({{gathered / 2, w}}), total.assign(0)});
  };
  const fr::Op train = fr::cond(calls.assign_add(1) % 2 == 0, apply, [] {});
  fr::Session session = session_for(g);
  session.run({}, {{x, floats({1, 5})}}, {train});
  EXPECT_TRUE(near(session.get(w), {10}));
  session.run({}, {{x, floats({3, 7})}}, {train});
  EXPECT_TRUE(near(session.get(w), {8}));
}

TEST_P(Scenario, ABatchOfOneOrNoneLeavesTheVarianceAlone) {
  const fr::Value x = g.input("x", fr::f32, {-1, 1});
  const fr::Value y = fr::nn::batch_norm(x, true, {.name = "norm"});
  fr::Session session = session_for(g);
  EXPECT_TRUE(near(session.run({y}, {{x, column({5})}}, g.updates())[0], {0}, 0));
  EXPECT_TRUE(near(statistics(session, "norm"), {0.5, 1}));
  session.run({y}, {{x, column({})}}, g.updates());
  EXPECT_TRUE(near(statistics(session, "norm"), {0.5, 1}));
}

TEST_P(Scenario, ANormKeepsItsPrecisionFarFromZero) {
  const fr::Value y = fr::nn::batch_norm(batch(column({10000, 10001, 10002, 10003})), true);
  EXPECT_TRUE(
      near(session_for(g).run({y})[0], {-1.341104, -0.447035, 0.447035, 1.341104}, kStated));
}

}  // namespace
