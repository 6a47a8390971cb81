// Misuse that no table reaches: abandoned frames, moved and destroyed objects, and faulty records.
#include <climits>

#include "tests/support.h"

namespace {

TEST(Misuse, NothingCanWaitForANodeOfALoopWhoseBodyThrew) {
  fr::Graph g;
  const fr::Variable w = g.variable("w", {}, 1);
  fr::Value write;
  const auto body = [&](const fr::Value& x) -> fr::Value {
    const auto scope = g.scope("abandoned");
    write = w.assign_add(x);
    g.add_to_collection("losses", write);
    fr::nn::batch_norm(fr::reshape(x, {1, 1}), true, {.update = fr::nn::NormUpdate::in_place});
    throw std::logic_error("a mistake");
  };
  EXPECT_THROW(repeat(2, w, [&](const fr::Value& x) { return repeat(2, x, body); }),
               std::logic_error);
  for (const fr::Strategy& strategy : {fr::Strategy(), replicas(2)}) {
    fr::Session session(g, {.strategy = strategy});
    for (const fr::Op& op : fr::Ops{write, fr::group({write}), fr::with_dependencies({write}, w)})
      EXPECT_TRUE(
          fails_with([&] { session.run({}, {}, {op}); }, {"abandoned", "not built to the end"}));
    EXPECT_TRUE(fails_with([&] { return g.collection("losses")[0] + 1; }, {"escapes"}));
    session.run({}, {}, {fr::Sgd({.learning_rate = 0.25}).minimize(w * w)});
    EXPECT_TRUE(near(session.get(w), {0.5}));
  }
  EXPECT_EQ(g.variable("next", {}, 1).name(), "next");
  EXPECT_TRUE(fr::to_dot(g).starts_with("digraph"));
}

TEST(Misuse, ALoopCannotBeRunWhileItIsBuilt) {
  fr::Graph g;
  fr::Session session(g);
  const fr::Value one = g.constant(1);
  const fr::Value three = repeat(2, one, [&](const fr::Value& x) {
    EXPECT_TRUE(fails_with([&] { session.run({x}); }, {"cannot be fetched"}));
    EXPECT_TRUE(fails_with([&] { session.run({}, {}, {x}); }, {"not built to the end"}));
    EXPECT_TRUE(near(session.run({one})[0], {1}));
    return x + 1;
  });
  EXPECT_TRUE(near(session.run({three})[0], {3}));
}

TEST(Misuse, AGradientRuleThatThrowsInALoopLeavesTheLoopDifferentiable) {
  fr::Graph g;
  bool broken = true;
  const auto rule = [&](const fr::Backward& b) {
    const fr::Value gradient = b.gradients[0] * 2 * b.inputs[0];
    return broken ? throw std::logic_error("a mistake") : fr::Values{gradient};
  };
  const fr::Value x = g.constant(2.0F);
  const fr::Value y =
      repeat(2, x, [&](const fr::Value& v) { return fr::custom_gradient({v * v}, {v}, rule)[0]; });
  EXPECT_TRUE(fails_with([&] { fr::gradients(y, {x}); }, {"custom_gradient", "a mistake"}));
  broken = false;
  EXPECT_TRUE(near(evaluate(fr::gradients(y, {x})[0]), {32}));
}

// NOLINTBEGIN(bugprone-use-after-move, clang-analyzer-cplusplus.Move, performance-move-const-arg)
TEST(Misuse, WhatHasBeenMovedFromWorksOrSaysSo) {
  fr::Graph g;
  const fr::Value one = g.constant(1.0F) + 0;
  fr::Session session(g);
  fr::Step step = session.prepare({one});
  fr::Trace trace;
  fr::Cancellation cancellation;
  const auto heirs = std::tuple(std::move(g), std::move(session), std::move(step), std::move(trace),
                                std::move(cancellation));
  EXPECT_TRUE(fails_with([&] { g.constant(1); }, {"moved from"}));
  EXPECT_TRUE(fails_with([&] { return fr::Session(g); }, {"moved from"}));
  EXPECT_TRUE(fails_with([&] { session.run({one}); }, {"moved from"}));
  EXPECT_TRUE(fails_with([&] { return fr::Trainer(session, {.inputs = {one}}); }, {"moved from"}));
  EXPECT_TRUE(fails_with([&] { step(); }, {"empty"}));
  EXPECT_TRUE(
      near(std::get<fr::Step>(heirs)({}, {.cancellation = cancellation, .trace = trace})[0], {1}));
  cancellation.cancel();
  EXPECT_TRUE(std::get<fr::Cancellation>(heirs).cancelled());
}
// NOLINTEND(bugprone-use-after-move, clang-analyzer-cplusplus.Move, performance-move-const-arg)

TEST(Misuse, ATrainerAndAScopeOutliveTheirSessionAndGraph) {
  std::optional<fr::Trainer> trainer;
  std::optional<fr::ScopeGuard> scope;
  {
    fr::Graph g;
    const fr::Value x = g.input("x", fr::f32, {-1});
    fr::Session session(g);
    trainer.emplace(session, fr::Model{.inputs = {x}, .outputs = {x * 2}});
    scope.emplace(g.scope("left"));
    EXPECT_TRUE(
        fails_with([&] { return fr::Trainer(session, {.inputs = {x + 1}}); }, {"Graph::input"}));
  }
  EXPECT_TRUE(near(trainer->predict(fr::data::Dataset::from_tensors({floats({1, 2})}).batch(1))[0],
                   {2, 4}));
  trainer.reset();
}

TEST(Misuse, ASessionRefusesAnotherGraphsVariablesAndInputs) {
  fr::Graph other;
  const fr::Variable w = other.variable("w", {}, 1);
  const fr::Value x = other.input("x", fr::f32, {});
  fr::Session session{fr::Graph()};
  EXPECT_TRUE(fails_with([&] { session.get(w); }, {"another graph"}));
  EXPECT_TRUE(fails_with([&] { session.set(w, 1); }, {"another graph"}));
  EXPECT_TRUE(fails_with([&] { session.run({}, {{x, 1}}); }, {"another graph"}));
  EXPECT_TRUE(fails_with([&] { session.run({}, {}, {x}); }, {"another graph"}));
  EXPECT_TRUE(fails_with([&] { session.run({}, {{fr::Value(), 1}}); }, {"empty"}));
  EXPECT_TRUE(fails_with([&] { session.get(fr::Variable()); }, {"empty"}));
  EXPECT_TRUE(fails_with([&] { fr::Session(other).get(w, 1); }, {"no replica 1"}));
}

TEST(Misuse, IntegerDivisionNeverTraps) {
  for (const auto& [lowest, dtype] :
       {std::pair<std::int64_t, fr::DType>{INT_MIN, fr::i32}, {INT64_MIN, fr::i64}}) {
    fr::Graph g;
    const fr::Value fed = g.input("divisor", dtype, {});
    const fr::Value x = g.constant(fr::Tensor(lowest).to(dtype));
    // Fed, folded as a constant, in an array, and in a loop that is compiled to one kernel.
    for (const fr::Value& quotient :
         {x / fed, x / (x - x - 1) + 0 / fed, fr::gather(fr::broadcast_to(x, {40}) / fed, 0),
          repeat(1, x, [&](const fr::Value& v) { return v / fed + v % fed; })}) {
      EXPECT_EQ(evaluate(quotient, {{fed, -1}}).item<std::int64_t>(), lowest);
      EXPECT_TRUE(fails_with([&] { evaluate(quotient, {{fed, 0}}); }, {"by zero"}));
    }
  }
}

TEST(Misuse, ARecordThatBreaksItsContractIsAnError) {
  const fr::Primitive sound{.name = "mine",
                            .infer = [](const fr::Signature& s) { return s.inputs; },
                            .cpu = [](const fr::Signature&) -> fr::Kernel {
                              return [](const fr::KernelContext& c) {
                                c.output_tensor(0) = c.input_tensor(0);
                              };
                            },
                            .traits = {.makes_outputs = true}};
  const auto expect = [&](const std::function<void(fr::Primitive&)>& spoil, const char* text) {
    fr::Primitive record = sound;
    spoil(record);
    for (const fr::Strategy& strategy : {fr::Strategy(), replicas(2)}) {
      fr::Graph g;
      const fr::Value x = g.input("x", fr::f32, {-1});
      const auto run = [&] {
        fr::Session(g, {.strategy = strategy})
            .run({fr::apply(record, {x})[0] + 1}, {{x, noise({900})}});
      };
      EXPECT_TRUE(fails_with(run, {"mine", "handles_test.cc", text}));
    }
  };
  expect([](auto& r) { r.infer = [](const fr::Signature&) { return fr::Types(); }; }, "no outputs");
  expect([](auto& r) { r.cpu = [](const fr::Signature&) { return fr::Kernel(); }; },
         "empty Kernel");
  expect([](auto& r) { r.cpu = [](const fr::Signature&) -> fr::Kernel { throw 1; }; },
         "not a std::exception");
  expect([](auto& r) { r.cost = [](const fr::Signature& s) { return s.get<double>(); }; },
         "not of the type that `get` asks for");
  expect(
      [](auto& r) {
        r.cpu = [](const fr::Signature&) -> fr::Kernel {
          return [](const fr::KernelContext& c) { c.output_tensor(0) = floats({1}); };
        };
      },
      "gave f32[1], where its shape rule says f32[900]");
}

TEST(Misuse, FramesNestOnlySoDeep) {
  fr::Graph g;
  const fr::Value x = g.constant(1.0F);
  const std::function<fr::Value(const fr::Value&, int)> nest = [&](const fr::Value& v, int depth) {
    return depth == 0 ? v * 3
                      : repeat(1, v, [&](const fr::Value& u) { return nest(u, depth - 1); });
  };
  EXPECT_TRUE(fails_with([&] { nest(x, 100'000); }, {"nest at most 64 deep"}));
  EXPECT_TRUE(near(evaluate(fr::gradients(nest(x, 64), {x})[0]), {3}));
}

TEST(CpuSession, LackOfMemoryWhileInitializingIsNotHeldAgainstTheVariable) {
  fr::Graph g;
  bool is_short = true;
  const fr::Value first = calling(g.constant(3.0F), [&] {
    if (is_short) throw std::bad_alloc();
  });
  const fr::Variable w = g.variable("w", {}, first);
  fr::Session session(g);
  EXPECT_TRUE(fails_with([&] { session.get(w); }, {"out of memory"}));
  is_short = false;
  EXPECT_TRUE(near(session.get(w), {3}));
}

}  // namespace
