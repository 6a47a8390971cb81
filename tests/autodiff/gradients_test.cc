// Gradients in and through frames, of higher order, and with rules of the user's own.
#include <cmath>

#include "tests/support.h"

namespace {

fr::Value gradient(const fr::Value& y, const fr::Value& x) { return fr::gradients(y, {x})[0]; }

TEST(Gradients, AreZeroWhereThereIsNoPathAndErrorsWhereThereCanBeNone) {
  fr::Graph g;
  const fr::Value x = g.constant(floats({1, 2}));
  const fr::Value count = g.constant(3);
  EXPECT_TRUE(near(evaluate(gradient(fr::stop_gradient(x) * 2, x)), {0, 0}));
  EXPECT_TRUE(near(evaluate(gradient(fr::floor(x) * x, x)), {1, 2}));
  EXPECT_TRUE(fails_with([&] { gradient(x, count); }, {"no gradient with respect to", "i32[]"}));
  EXPECT_TRUE(fails_with([&] { gradient(count, x); }, {"only floats"}));
  EXPECT_TRUE(fails_with([&] { fr::gradients({x}, {x}, {g.constant(1.0F)}); },
                         {"a seed of f32[] does not fit"}));
}

TEST(Gradients, ReachIntermediateValuesAndEveryReadOfAVariable) {
  fr::Graph g;
  const fr::Variable w = g.variable("w", {}, fr::init::constant(3));
  const fr::Value middle = w * w;
  const fr::Value y = repeat(2, middle, [&](const fr::Value& x) { return x * w; });
  EXPECT_TRUE(near(evaluate(fr::stack(fr::gradients(y, {w, middle, y}))), {108, 9, 1}));
}

TEST(Gradients, OfEveryOrderPassThroughLoopsAndBranches) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f64, {});
  const auto times_x = [&](const fr::Value& y) {
    return fr::cond(y > 0, [&] { return y * x; }, [&] { return y; });
  };
  for (const bool recompute : {false, true}) {
    fr::Values orders{repeat(2, x, [&](const fr::Value& y) { return repeat(2, y, times_x); },
                             {.recompute = recompute})};
    for (int i = 0; i < 3; ++i) orders.push_back(gradient(orders.back(), x));
    EXPECT_TRUE(near(evaluate(fr::stack(orders), {{x, 2.0}}), {32, 80, 160, 240}));  // of x^5
    EXPECT_TRUE(near(evaluate(fr::stack(orders), {{x, -2.0}}), {-2, 1, 0, 0}));
  }
}

TEST(Gradients, CanBeBuiltInsideALoopAndDifferentiatedFromOutside) {
  fr::Graph g;
  const fr::Value rate = g.input("rate", fr::f64, {});
  // Three steps of descent on x², each multiplying x by 1 - 2 · rate.
  const fr::Value x = repeat(
      3, g.constant(1.0), [&](const fr::Value& at) { return at - (rate * gradient(at * at, at)); });
  EXPECT_TRUE(near(evaluate(fr::stack({x, gradient(x, rate)}), {{rate, 0.25}}), {0.125, -1.5}));
}

TEST(Gradients, BuiltInsideALoopReachThroughALoopOutsideIt) {
  fr::Graph g;
  const fr::Value x = g.constant(2.0);
  const fr::Value cube = repeat(2, x, [&](const fr::Value& y) { return y * x; });
  const fr::Value y =
      repeat(2, g.constant(1.0), [&](const fr::Value& scale) { return gradient(scale * cube, x); });
  EXPECT_TRUE(near(evaluate(fr::stack({y, gradient(y, x)})), {144, 288}));  // 9x⁴
}

TEST(Gradients, AWholeTrainingLoopFitsInOneRun) {
  fr::Graph g;
  const fr::Variable w = g.variable("w", {}, fr::init::ones());
  const fr::Value done = repeat(3, g.constant(0), [&](const fr::Value& unused) {
    fr::Sgd({.learning_rate = 0.1}).minimize(w * w);
    return unused;
  });
  fr::Session session(g);
  session.run({done});
  EXPECT_TRUE(near(session.get(w), {0.512}));
  EXPECT_TRUE(near(session.get(fr::global_step(g)), {3}));
}

TEST(Gradients, PassThroughLoopVariablesThatChangeShape) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1});
  const auto grow = [&](const fr::Value& y) { return fr::concat({y * 2, x}, 0); };
  const fr::Value y = repeat(2, x, grow, {.shapes = {std::nullopt, fr::Shape{-1}}});
  const fr::Feeds feeds{{x, floats({1, 3})}};
  const fr::Value slope = gradient(fr::square(y), x);
  EXPECT_TRUE(near(evaluate(y, feeds), {4, 12, 2, 6, 1, 3}));
  EXPECT_TRUE(near(evaluate(slope, feeds), {42, 126}));
  EXPECT_TRUE(near(evaluate(gradient(slope, x), feeds), {42, 42}));
  EXPECT_TRUE(fails_with([&] { evaluate(repeat(2, x, grow), feeds); },
                         {"changes from [2] to [4]", "`shapes` option"}));
}

TEST(Gradients, IndexingInALoopAddsIntoOneArray) {
  fr::Graph g;
  const fr::Value rows = fr::ones(g, {512, 512});
  const auto [count, total] =
      fr::while_loop([](const fr::Value& i, const fr::Value&) { return i < 512; },
                     [&](const fr::Value& i, const fr::Value& sum) {
                       return std::tuple{i + 1, sum + fr::sum(fr::gather(rows, i / 2))};
                     },
                     std::tuple{g.constant(0), g.constant(0.0F)});
  fr::Session session(g, {.threads = 1});
  EXPECT_TRUE(
      near(session.run({fr::mean(fr::reshape(gradient(total, rows), {2, -1}), 1)})[0], {2, 0}));
  EXPECT_LT(session.memory().peak, 3 << 19);
}

const fr::Primitive& cube_record(bool with_gradient) {
  static const fr::Primitive plain{
      .name = "cube",
      .infer = [](const fr::Signature& s) { return s.inputs; },
      .cpu = [](const fr::Signature& s) -> fr::Kernel {
        return [count = s.shape(0).elements()](const fr::KernelContext& c) {
          c.parallel_for(count, 1, [&](std::int64_t first, std::int64_t last) {
            for (std::int64_t i = first; i < last; ++i)
              c.output<double>(0)[i] = std::pow(c.input<double>(0)[i], 3);
          });
        };
      }};
  static const fr::Primitive differentiable = [] {
    fr::Primitive record = plain;
    record.gradient = [](const fr::Backward& b) {
      return fr::Values{b.gradients[0] * 3 * fr::square(b.inputs[0])};
    };
    return record;
  }();
  return with_gradient ? differentiable : plain;
}

TEST(UserOps, WorkInLoopsAndSayWhenTheyHaveNoGradient) {
  fr::Graph g;
  const fr::Value x = g.constant(Numbers{1, 2});
  const fr::Value y =
      repeat(2, x, [](const fr::Value& v) { return fr::apply(cube_record(true), {v})[0]; });
  EXPECT_TRUE(near(evaluate(y), {1, 512}));
  EXPECT_TRUE(near(evaluate(gradient(gradient(y, x), x)), {72, 9216}));
  const fr::Value opaque = fr::apply(cube_record(false), {x})[0];
  EXPECT_TRUE(
      fails_with([&] { gradient(opaque, x); }, {"cube (gradients_test.cc:", "no gradient rule"}));

  // A first gradient that is made of such an op has no second.
  const auto rule = [](const fr::Backward& b) { return fr::apply(cube_record(false), b.inputs); };
  const fr::Value first = gradient(fr::custom_gradient({x * 1}, {x}, rule)[0], x);
  EXPECT_TRUE(near(evaluate(first), {1, 8}));
  EXPECT_TRUE(fails_with([&] { gradient(first, x); }, {"cube", "no gradient rule"}));
}

TEST(CustomGradient, MayUseAnyValueOfItsIteration) {
  for (const bool recompute : {false, true}) {
    fr::Graph g;
    const fr::Value x = g.constant(1.5);
    const auto body = [](const fr::Value& v) {
      const fr::Value next = v + 1;
      return fr::custom_gradient({fr::floor(next)}, {v}, [next](const fr::Backward& b) {
        return fr::Values{b.gradients[0] * next};
      })[0];
    };
    const fr::Value y = repeat(2, x, [&](const fr::Value& v) { return repeat(1, v, body); },
                               {.recompute = recompute});
    EXPECT_TRUE(near(evaluate(fr::stack({y, gradient(y, x)})), {3, 7.5}));
  }
}

TEST(CustomGradient, MayClipTheUsualGradientInAnyFrame) {
  for (const bool recompute : {false, true}) {
    fr::Graph g;
    const fr::Variable w = g.variable("w", {}, fr::init::ones());
    const auto clipped_cube = [&](const fr::Value& x) {
      const fr::Value weight = w.read();
      const fr::Value y = repeat(2, x, [&](const fr::Value& v) { return v * x; }) * weight;
      return fr::custom_gradient({y}, {x, weight}, [=](const fr::Backward& b) {
        const fr::Values usual = fr::gradients({y}, {b.inputs[0], w}, b.gradients);
        return fr::Values{fr::minimum(usual[0], 20), usual[1]};
      })[0];
    };
    const fr::Value x = g.constant(floats({1, 2, 3}));
    const auto in_branch = [&](const fr::Value& row) {
      return fr::cond(row > 0, [&] { return clipped_cube(row); }, [&] { return row; });
    };
    for (const fr::Value& y :
         {clipped_cube(x), fr::map_fn(clipped_cube, x, {.recompute = recompute}),
          fr::map_fn(in_branch, x, {.recompute = recompute})}) {
      const fr::Values slopes = fr::gradients(y, {x, w});
      EXPECT_TRUE(near(evaluate(slopes[0]), {3, 12, 20}));
      EXPECT_TRUE(near(evaluate(slopes[1]), {36}));
    }
  }
}

TEST(Gradients, PassThroughABranchWhoseSidesDifferInSize) {
  fr::Graph g;
  const fr::Value pair = fr::zeros(g, {1, 2});
  const fr::Value triple = fr::zeros(g, {1, 3});
  const fr::Value y =
      fr::cond(g.constant(false), [&] { return fr::sin(pair); }, [&] { return fr::sin(triple); });
  EXPECT_TRUE(near(
      evaluate(fr::concat(fr::gradients(fr::matmul(y, fr::ones(g, {3, 4})), {pair, triple}), 1)),
      {0, 0, 4, 4, 4}));
}

TEST(CustomGradient, OfTheWrongShapeIsAnError) {
  fr::Graph g;
  const fr::Value x = g.constant(floats({1, 2}));
  const fr::Value y = fr::custom_gradient(
      {x}, {x}, [](const fr::Backward& b) { return fr::Values{fr::sum(b.gradients[0])}; })[0];
  EXPECT_TRUE(
      fails_with([&] { gradient(y, x); }, {"custom_gradient", "f32[] for an input of f32[2]"}));
}

TEST(Recompute, KeepsOneBlocksValuesAndRepeatsNoEffect) {
  constexpr std::size_t kBytes = 1 << 18;
  const auto run = [](bool recompute) {
    fr::Graph g;
    int calls = 0;
    const fr::Variable scale = g.variable("scale", {}, fr::init::ones());
    const auto block = [&](const fr::Value& input) {
      fr::Value h =
          fr::nn::dropout(input, 0.1) * calling(scale.assign_add(0.125), [&] { ++calls; });
      for (int i = 0; i < 12; ++i) h = fr::tanh(h * 1.5);
      return h;
    };
    const fr::Value x = g.constant(noise({kBytes / 4}));
    fr::Value y = x;
    for (int i = 0; i < 8; ++i) y = recompute ? fr::recompute(block, y) : block(y);
    fr::Session session(g, {.threads = 4});
    const Numbers slope = numbers(session.run({gradient(y, x)})[0]);
    EXPECT_EQ(calls, 8);
    EXPECT_TRUE(near(session.get(scale), {2}));
    return std::pair{slope, session.memory().peak / kBytes};
  };
  const auto [kept, kept_arrays] = run(false);
  const auto [recomputed, recomputed_arrays] = run(true);
  EXPECT_EQ(recomputed, kept);
  EXPECT_GE(kept_arrays, 8 * 12);
  EXPECT_LE(recomputed_arrays, 8 + 12 + 4);
}

}  // namespace
