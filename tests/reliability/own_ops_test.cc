// Mistakes in a user's own op.
#include "tests/support.h"

namespace {

fr::Primitive doubling(const std::string& name) {
  return {.name = name,
          .infer = [](const fr::Signature& s) { return fr::Types{s.inputs[0]}; },
          .cpu = [](const fr::Signature& s) -> fr::Kernel {
            return [count = s.shape(0).elements()](const fr::KernelContext& c) {
              for (int i = 0; i < count; ++i) c.output<float>(0)[i] = 2 * c.input<float>(0)[i];
            };
          }};
}

TEST(OwnOp, ThatTakesItsDataAsAnotherTypeFails) {
  fr::Primitive twice = doubling("twice");
  for (const bool pure : {false, true}) {
    twice.traits.pure = pure;
    for (const fr::DType dtype : {fr::f64, fr::bf16, fr::i32}) {
      fr::Graph g;
      EXPECT_TRUE(fails_with(
          [&] { evaluate(fr::apply(twice, {g.constant(floats({1, 2}).to(dtype))})[0]); },
          {"twice", "own_ops_test.cc", "as f32, but that is " + std::string(to_string(dtype))}));
      EXPECT_TRUE(near(evaluate(fr::apply(twice, {g.constant(floats({1, 2}))})[0]), {2, 4}));
    }
  }
}

TEST(OwnOp, ThatAsksForATensorThatItDoesNotHaveOrChangesItsMindFails) {
  fr::Primitive odd = doubling("odd");
  odd.cpu = [](const fr::Signature&) -> fr::Kernel {
    return [](const fr::KernelContext& c) { c.input<float>(1); };
  };
  fr::Primitive fickle = doubling("fickle");
  fickle.infer = [](const fr::Signature& s) {
    return fr::Types{{s.shape(0).known() ? fr::f64 : fr::f32, s.shape(0)}};
  };
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1});
  EXPECT_TRUE(fails_with([&] { evaluate(fr::apply(odd, {x})[0], {{x, floats({1})}}); },
                         {"odd", "input 1, but it has 1"}));
  EXPECT_TRUE(fails_with([&] { evaluate(fr::apply(fickle, {x})[0] + 1, {{x, floats({1})}}); },
                         {"fickle", "and now f64[1]"}));
}

TEST(OwnOp, WhoseGradientWouldBroadcastFails) {
  const auto too_few = [](const fr::Backward& b) {
    return fr::Values{fr::slice(b.gradients[0], 0, {0, 1})};
  };
  fr::Primitive twice = doubling("twice");
  twice.gradient = too_few;
  for (const std::int64_t rows : {2, -1}) {
    fr::Graph g;
    const fr::Value x = g.input("x", fr::f32, {rows, 3});
    const fr::Value y = fr::sin(x);
    const auto slope = [&](const fr::Value& of) {
      evaluate(fr::gradients(of, {x})[0], {{x, noise({2, 3})}});
    };
    EXPECT_TRUE(
        fails_with([&] { slope(fr::apply(twice, {y})[0]); }, {"twice", "[1, 3]", "[2, 3]"}));
    EXPECT_TRUE(fails_with([&] { slope(fr::custom_gradient({y}, {y}, too_few)[0]); },
                           {"custom_gradient", "[1, 3]", "[2, 3]"}));
    EXPECT_TRUE(fails_with(
        [&] { evaluate(fr::gradients({y}, {x}, {fr::ones(g, {1, 3})})[0], {{x, noise({2, 3})}}); },
        {"seed", "[1, 3]"}));
  }
}

TEST(OwnOp, IsNotTakenForTheLibrarysOfTheSameName) {
  fr::Primitive three = doubling("multiply");
  three.cpu = [](const fr::Signature&) -> fr::Kernel {
    return [](const fr::KernelContext& c) { *c.output<int>(0) = 3; };
  };
  fr::Graph g;
  EXPECT_TRUE(near(evaluate(fr::ones(g, {fr::apply(three, {g.constant(1), g.constant(2)})[0]})),
                   {1, 1, 1}));
  EXPECT_TRUE(near(evaluate(fr::ones(g, {fr::apply(three, {g.constant(1)})[0]})), {1, 1, 1}));
}

TEST(OwnOp, ThatSwapsItsOutputForASmallerOneFails) {
  fr::Primitive small = doubling("small");
  small.cpu = [](const fr::Signature&) -> fr::Kernel {
    return [](const fr::KernelContext& c) { c.output_tensor(0) = c.allocate(fr::f32, {1}); };
  };
  fr::Graph g;
  const fr::Value x = fr::ones(g, {4});
  EXPECT_TRUE(fails_with([&] { evaluate(fr::apply(small, {x})[0] + x); }, {"small", "[4]"}));
}

TEST(OwnOp, UnderF16ItsRuleSeesTheForwardValuesAndLosesNoSmallGradient) {
  fr::Primitive same = doubling("same");
  same.traits.makes_outputs = true;
  same.cpu = [](const fr::Signature& s) -> fr::Kernel {
    EXPECT_EQ(s.dtype(0), fr::f16);
    return [](const fr::KernelContext& c) { c.output_tensor(0) = c.input_tensor(0); };
  };
  same.gradient = [&](const fr::Backward& b) { return fr::apply(same, b.gradients); };
  fr::Graph g;
  const auto policy = fr::mixed_precision(g, fr::f16);
  const fr::Value w = g.constant(column({0.5}));
  const fr::Value h = fr::matmul(g.constant(column({2})), w);
  const fr::Value soft = h * h;
  const fr::Value hard = fr::custom_gradient({fr::sign(h)}, {h}, [&](const fr::Backward& b) {
    return fr::gradients({soft}, {b.inputs[0]}, b.gradients);
  })[0];
  EXPECT_TRUE(near(evaluate(fr::gradients(hard, {w})[0]), {4}));
  const fr::Value faint = fr::sum(fr::apply(same, {h})[0]) * 0x1p-40;
  EXPECT_TRUE(near(evaluate(fr::gradients(faint, {w})[0] * 0x1p40), {2}));
}

}  // namespace
