// Control edges, variables and batch norm in loops and branches.
#include <algorithm>
#include <cmath>

#include "tests/scenarios/scenario.h"

namespace {

fr::Value norm_of_column(const fr::Value& y) {
  return fr::nn::batch_norm(y, true,
                            {.name = "norm",
                             .gamma_initializer = fr::init::constant(1.5),
                             .beta_initializer = fr::init::constant(0.5)});
}

TEST_P(Scenario, AnEdgeIntoALoopRunsOnceBeforeIt) {
  const fr::Variable x = g.variable("x", {}, fr::init::constant(1));
  const fr::Value bump = x.assign_add(g.constant(1.0F));
  const auto [count, total] = fr::while_loop(
      [&](const fr::Value& i, const fr::Value&) { return i < 5; },
      [&](const fr::Value& i, const fr::Value& sum) {
        const auto after = g.control_dependencies({bump});
        return std::tuple{i + 1, sum + x.read()};
      },
      std::tuple{g.constant(0), g.constant(0.0F)}, {.parallel_iterations = parallel()});
  fr::Session session = session_for(g);
  EXPECT_TRUE(near(session.run({total})[0], {10}));
  EXPECT_TRUE(near(session.get(x), {2}));
  EXPECT_TRUE(near(session.run({total})[0], {15}));
}

TEST_P(Scenario, ANormsUpdatesInALoopAreAwaitedOutside) {
  const fr::Value y = loop(5, batch(column({1, 2, 3, 4})), norm_of_column);
  for (const bool with_second_norm : {false, true}) {
    if (with_second_norm) fr::nn::batch_norm(batch(column({1, 3})), true, {.name = "outer"});
    const fr::Value loss = fr::with_dependencies(
        {fr::group(g.updates())}, fr::sum(fr::gather(y, 0) + (2 * fr::gather(y, 3))));
    const fr::Values slopes = fr::gradients(loss, {named("norm/gamma"), named("norm/beta")});
    fr::Session session = session_for(g);
    const std::vector<fr::Tensor> out = session.run({loss, slopes[0], slopes[1]});
    EXPECT_TRUE(near(out[0], {3.512014}, kStated));
    EXPECT_TRUE(near(out[1], {1.341939}, kStated));
    EXPECT_TRUE(near(out[2], {3}, kStated));
    EXPECT_TRUE(near(statistics(session, "norm"), {0.335975, 1.731004}, kStated));
    if (with_second_norm) {
      EXPECT_TRUE(near(statistics(session, "outer"), {0.2, 1.1}));
    }
  }
}

TEST_P(Scenario, ANormOfRankOneTrainsInALoop) {
  const fr::Value y = loop(5, g.constant(floats({1, 2, 3, 4})),
                           [](const fr::Value& x) { return fr::nn::batch_norm(x, true); });
  const fr::Value loss = fr::with_dependencies({fr::group(g.updates())}, fr::mean(y));
  const fr::Op train = fr::Adam({.learning_rate = 0.001}).minimize(loss);
  fr::Session session = session_for(g);
  EXPECT_TRUE(near(session.run({loss}, {}, {train})[0], {0}, 0));
  EXPECT_TRUE(near(session.run({loss})[0], {-0.001}, 1e-8));
}

TEST_P(Scenario, VariablesDeclaredInABodyAreMadeOnce) {
  const fr::Value ones = fr::ones(g, {2, 3, 4});
  const auto cell = [&](const fr::Value& x, const fr::Values& state) {
    return fr::nn::Recurrent{x * g.variable("in_cell", {4}, fr::init::normal()), state};
  };
  const fr::Value rnn =
      fr::nn::dynamic_rnn(cell, ones, {}, {.parallel_iterations = parallel()}).output;
  const auto scale = [&](const fr::Value& x) {
    return x * g.variable("in_map", {4}, fr::random_uniform(g, {4}) + 1);
  };
  const fr::Value mapped = fr::map_fn(
      [&](const fr::Value& rows) {
        return fr::map_fn(scale, rows, {.parallel_iterations = parallel()});
      },
      ones, {.parallel_iterations = parallel()});
  ASSERT_EQ(g.variables().size(), 2);
  fr::Session session = session_for(g);
  for (const auto& [output, name] : {std::pair{rnn, "in_cell"}, {mapped, "in_map"}}) {
    const Numbers weights = numbers(session.get(named(name)));
    EXPECT_NE(weights[0], weights[1]);
    for (int run = 0; run < 2; ++run) {
      const fr::Tensor rows = session.run({output})[0].reshaped({6, 4});
      for (int row = 0; row < 6; ++row) EXPECT_TRUE(near(rows.rows(row, row + 1), weights, 0));
    }
  }
}

TEST_P(Scenario, AnInitializerThatDependsOnTheIterationIsABuildError) {
  const auto body = [&](const fr::Value& x) -> fr::Value { return g.variable("v", {}, x * 2); };
  EXPECT_TRUE(fails_with([&] { loop(3, g.constant(1.0F), body); },
                         {"variable \"v\"", "loops_test.cc", "depends on the iteration"}));
  EXPECT_TRUE(
      fails_with([&] { fr::map_fn(body, fr::ones(g, {3})); }, {"depends on the iteration"}));
}

TEST_P(Scenario, AnInnerLoopRunsAsOftenAsTheOuterCounterSays) {
  const fr::Value x = g.constant(3.0F);
  const fr::Variable w = g.variable("w", {}, fr::init::constant(2));
  const auto [count, y] = fr::while_loop(
      [](const fr::Value& i, const fr::Value&) { return i < 3; },
      [&](const fr::Value& i, const fr::Value& outer) {
        return std::tuple{i + 1, loop(i, outer, [&](const fr::Value& v) { return v * w; })};
      },
      std::tuple{g.constant(0), x}, {.parallel_iterations = parallel()});
  const fr::Values slopes = fr::gradients(y, {x, w});
  EXPECT_TRUE(near(session_for(g).run({fr::stack({y, slopes[0], slopes[1]})})[0], {24, 8, 36}));
}

TEST_P(Scenario, ALoopOfZeroIterationsHasGradientsAndAnEmptyStack) {
  const fr::Value n = g.input("n", fr::i32, {});
  const fr::Value y = batch(floats({1, 2}));
  const fr::Value w = g.constant(floats({3, 4}));
  const fr::Scanned all =
      fr::scan([&](const fr::Values& state,
                   const fr::Values&) { return fr::Scanned{{state[0] * w}, state}; },
               {}, {y}, {.length = n, .parallel_iterations = parallel()});
  fr::Session session = session_for(g);
  for (const fr::Value& last :
       {all.state[0], loop(n, y, [&](const fr::Value& v) { return v * w; })}) {
    const fr::Value total = fr::sum(last) + fr::sum(w);
    const fr::Value slopes = fr::concat(fr::gradients(total, {y, w}), 0);
    const std::vector<fr::Tensor> none = session.run({total, slopes, all.outputs[0]}, {{n, 0}});
    EXPECT_TRUE(near(none[0], {10}));
    EXPECT_TRUE(near(none[1], {1, 1, 1, 1}));
    EXPECT_EQ(to_string(none[2].shape()), "[0, 2]");
    const std::vector<fr::Tensor> two = session.run({total, slopes}, {{n, 2}});
    EXPECT_TRUE(near(two[0], {48}));
    EXPECT_TRUE(near(two[1], {9, 16, 7, 17}));
  }
}

TEST_P(Scenario, WritesInALoopTakeEffectInOrder) {
  const fr::Variable v = g.variable("v", {10}, fr::init::ones());
  const fr::Value done =
      fr::while_loop([](const fr::Value& i) { return i < 10; },
                     [&](const fr::Value& i) {
                       v.assign(fr::scatter(v, i, fr::gather(v, i - 1) + fr::gather(v, i - 2)));
                       return i + 1;
                     },
                     g.constant(2), {.parallel_iterations = parallel()});
  fr::Session session = session_for(g);
  session.run({done});
  EXPECT_TRUE(near(session.get(v), {1, 1, 2, 3, 5, 8, 13, 21, 34, 55}));
}

TEST_P(Scenario, DropoutInALoopDrawsANewMaskEachTimeAndItsGradientUsesTheSame) {
  for (const bool recompute : {false, true}) {
    const fr::Value x = fr::as_batch(fr::ones(g, {4096}));
    const fr::Value y = repeat(3, x, [](const fr::Value& v) { return fr::nn::dropout(v, 0.5); },
                               {.parallel_iterations = parallel(), .recompute = recompute});
    fr::Session session = session_for(g);
    const std::vector<fr::Tensor> out = session.run({y, fr::gradients(y, {x})[0]});
    const Numbers values = numbers(out[0]);
    EXPECT_EQ(std::ranges::count(values, 0) + std::ranges::count(values, 8), 4096);
    EXPECT_NEAR(std::ranges::count(values, 8), 512, 85);  // four standard deviations
    EXPECT_EQ(numbers(out[1]), values);
    EXPECT_NE(numbers(session.run({y})[0]), values);
  }
}

TEST_P(Scenario, TheUntakenSideGivesNoNan) {
  const fr::Value x = g.input("x", fr::f32, {});
  const fr::Value branched =
      fr::cond(x > 0, [&] { return fr::sqrt(x); }, [&] { return g.constant(0.0F); });
  const fr::Value selected = fr::select(x > 0, fr::sqrt(x), 0);
  const fr::Value slopes =
      fr::stack({fr::gradients(branched, {x})[0], fr::gradients(selected, {x})[0]});
  fr::Session session = session_for(g);
  EXPECT_TRUE(near(session.run({slopes}, {{x, 4}})[0], {0.25, 0.25}));
  EXPECT_TRUE(near(session.run({slopes}, {{x, 0}})[0], {0, 0}, 0));
  EXPECT_TRUE(near(session.run({slopes}, {{x, -1}})[0], {0, 0}, 0));
}

TEST_P(Scenario, ALoopSavesOnlyWhatItsGradientReads) {
  constexpr std::size_t kKiB = 1024;
  const fr::Variable w = g.variable("w", {256, 256}, fr::init::constant(1.0 / 256));
  const fr::Value captured =
      loop(1000, fr::ones(g, {256, 1}), [&](const fr::Value& h) { return fr::matmul(w, h); });
  const fr::Value carried = fr::while_loop(
      [](const fr::Values& s) { return s[0] < 1000; },
      [](const fr::Values& s) { return fr::Values{s[0] + 1, fr::matmul(s[2], s[1]), s[2]}; },
      fr::Values{g.constant(0), fr::ones(g, {256, 1}), w}, {.parallel_iterations = parallel()})[1];
  for (const fr::Value& h : {captured, carried}) {
    const fr::Value slope = fr::mean(fr::gradients(h, {w})[0]);
    fr::Session session = session_for(g);
    session.run({h});
    EXPECT_LT(session.memory(session.device()).peak, (256 + 32) * kKiB);  // w itself
    EXPECT_TRUE(near(session.run({slope})[0], {1000}, 0.01));
    // The saved h's, w, its gradient, and one more term of that for each iteration under way.
    EXPECT_GT(session.memory(session.device()).peak, 1000 * kKiB);
    EXPECT_LT(session.memory(session.device()).peak, (1000 + ((2 + parallel()) * 256) + 64) * kKiB);
  }
}

TEST_P(Scenario, AScanEndsWhenItsStateSaysSoOrAtItsLength) {
  const fr::Value goal = g.input("goal", fr::f32, {});
  const fr::Value start = batch(column({1, 2, 3}));
  const fr::Value w = g.constant(column({2}));
  const fr::Value terms = g.constant(floats({1, 0, 3, 1}));
  const auto step = [&](const fr::Values& state, const fr::Values& rows) {
    const fr::Value next = fr::matmul(state[0], w) + rows[0];
    return fr::Scanned{{next}, {next}};
  };
  const auto reached = [&](const fr::Values& state) { return fr::all(state[0] >= goal); };
  for (const bool recompute : {false, true}) {
    const fr::Scanned all =
        fr::scan(step, {terms}, {start},
                 {.until = reached, .parallel_iterations = parallel(), .recompute = recompute});
    const fr::Values slopes = fr::gradients(all.outputs[0], {w, terms});
    fr::Session session = session_for(g);
    const auto run_to = [&](float value) {
      return session.run({all.outputs[0], all.state[0], slopes[0], slopes[1]}, {{goal, value}});
    };
    // Two iterations sum to 6w + 3a + (6w + 3a)w + 3b, for the terms a and b.
    const std::vector<fr::Tensor> two = run_to(6);
    EXPECT_TRUE(near(two[0], {3, 5, 7, 6, 10, 14}));
    EXPECT_TRUE(near(two[1], {6, 10, 14}));
    EXPECT_TRUE(near(two[2], {33}));
    EXPECT_TRUE(near(two[3], {9, 3, 0, 0}));
    const std::vector<fr::Tensor> none = run_to(0);
    EXPECT_EQ(none[0].shape(), (fr::Shape{0, 3, 1}));
    EXPECT_TRUE(near(none[2], {0}));
    EXPECT_TRUE(near(run_to(1000)[1], {31, 47, 63}));
  }
  const auto fails = [&](const fr::ScanOptions& options, const std::string& message) {
    return fails_with([&] { fr::scan(step, {terms}, {start}, options); }, {message});
  };
  EXPECT_TRUE(fails({.until = reached, .reverse = true}, "does not go with `reverse`"));
  EXPECT_TRUE(fails({.length = 3, .until = reached}, "has 4 rows, but the loop has 3"));
  EXPECT_TRUE(fails({.until = [](const fr::Values& s) { return s[0] > 0; }}, "not bool[3, 1]"));
}

TEST_P(Scenario, AReadIsASnapshot) {
  const fr::Variable x = g.variable("x", {}, fr::init::zeros());
  const fr::Value old = x.read();
  const fr::Value both = fr::stack({old, x.assign_add(1)});
  fr::Session session = session_for(g);
  for (const double before : {0, 1, 2})
    EXPECT_TRUE(near(session.run({both})[0], {before, before + 1}));
}

TEST(LongChain, OfAMillionNodesBuildsDifferentiatesAndRuns) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f64, {});
  const fr::Value factor = g.constant(1.000001);
  fr::Value y = x;
  for (int i = 0; i < 1'000'000; ++i) y = y * factor;
  const double power = std::pow(1.000001, 1e6);
  EXPECT_TRUE(near(evaluate(fr::stack({y, fr::gradients(y, {x})[0]}), {{x, 2.0}}),
                   {2 * power, power}, 1e-8));
}

}  // namespace
