// Gradients where values are masked out, are not finite, or lie at an edge; and in 16 bits.
#include <algorithm>
#include <cmath>

#include "tests/support.h"

namespace {

using Layer = std::function<fr::Value(const fr::Value& x, const fr::Value& w)>;

TEST(Edges, AMaskedElementHasNoGradientThroughAnyElementwiseOp) {
  using Binary = fr::Value (*)(const fr::Value&, const fr::Value&);
  using V = const fr::Value&;
  for (const Binary op : std::vector<Binary>{
           [](V p, V y) { return fr::abs(p - y); }, [](V p, V y) { return p * y / (p + y); },
           [](V p, V y) { return fr::pow(p, y) + fr::pow(y, p); },
           [](V p, V y) { return (p % y) + (y % p); },
           [](V p, V y) { return fr::sqrt(p * y) + fr::rsqrt(p * y); },
           [](V p, V y) { return fr::exp(fr::log(p * y)) + fr::log1p(p * y); },
           [](V p, V y) { return fr::sin(fr::cos(p * y)); },
           [](V p, V y) { return fr::tanh(fr::sigmoid(p * y)); },
           [](V p, V y) { return fr::relu(fr::leaky_relu(p * y)); },
           [](V p, V y) { return fr::maximum(p, y) * fr::clip(p, y, 9); },
           [](V p, V y) { return fr::nn::sigmoid_cross_entropy(p, y); }}) {
    fr::Graph g;
    const auto slope = [&](float other) {
      const fr::Value p = g.constant({2.0F, 2.0F});
      const fr::Value y = g.constant({0.75F, other});
      return evaluate(fr::gradients(fr::select(g.constant({true, false}), op(p, y), 0), {p})[0]);
    };
    EXPECT_TRUE(near(slope(NAN), {numbers(slope(0.5))[0], 0}));
  }
}

TEST(Edges, PowersOfZero) {
  fr::Graph g;
  const fr::Value base = g.constant({0.0F, 0.0F, 0.0F, 2.0F});
  const fr::Value exponent = g.constant({0.0F, 1.0F, 2.0F, 0.0F});
  const fr::Values slopes = fr::gradients(fr::pow(base, exponent), {base, exponent});
  EXPECT_TRUE(near(evaluate(slopes[0]), {0, 1, 0, 0}));
  EXPECT_TRUE(near(evaluate(slopes[1]), {0, 0, 0, std::log(2)}));
}

/// The gradients when example 1 has `spoilt` in it, and the loss leaves that out or does not.
std::vector<fr::Tensor> slopes_of(const Layer& layer, const fr::Shape& input,
                                  const fr::Shape& weights, float spoilt, bool masks) {
  fr::Graph g;
  fr::Tensor data = noise(input);
  data.mutable_data<float>()[input.with(0, 1).elements() * 3 / 2] = spoilt;
  const fr::Value x = g.input("x", fr::f32, input);
  const fr::Value w = g.constant(noise(weights, fr::f32, 2));
  const fr::Value each = fr::sum(fr::flatten(fr::square(layer(x, w))), 1);
  const fr::Value loss = fr::nn::weighted_mean(each, fr::range(g, input[0]) != (masks ? 1 : 0));
  return fr::Session(g).run(fr::gradients(loss, {x, w}), {{x, data}});
}

TEST(Edges, AMaskedExampleCannotPoisonAProductAConvolutionOrASoftmax) {
  using V = const fr::Value&;
  const Layer looped = [](V x, V w) {
    return repeat(3, x, [&](V h) { return fr::tanh(fr::matmul(h, w)); });
  };
  const Layer convolved = [](V x, V w) {
    return fr::avg_pool(fr::max_pool(fr::conv2d(x, w), 2), 2);
  };
  for (const auto& [layer, input, weights] : std::vector<std::tuple<Layer, fr::Shape, fr::Shape>>{
           {[](V x, V w) { return fr::matmul(x, w); }, {3, 4}, {4, 2}},
           {[](V x, V w) { return fr::matmul(x, w, {.transpose_b = true}); },
            {40, 3, 48},
            {16, 48}},
           {[](V x, V w) { return fr::nn::attention(x * w, x, x); }, {3, 5, 4}, {4}},
           {[](V x, V w) { return fr::softmax(x * w) + fr::log_softmax(x + w); }, {3, 4}, {4}},
           {[](V x, V w) { return fr::nn::batch_norm(x, false) * w; }, {3, 4}, {4}},
           {looped, {3, 4}, {4, 4}},
           {convolved, {3, 8, 8, 2}, {3, 3, 2, 2}},
           {convolved, {3, 16, 16, 32}, {3, 3, 32, 32}},
           {[](V x, V w) { return fr::conv2d(x, w, {.strides = 2, .groups = 2}); },
            {3, 6, 6, 4},
            {3, 3, 2, 4}},
           {[](V x, V w) { return fr::conv2d_transpose(x, w, {.strides = 2}); },
            {3, 4, 4, 2},
            {2, 2, 3, 2}}}) {
    SCOPED_TRACE(to_string(input));
    const std::vector<fr::Tensor> clean = slopes_of(layer, input, weights, 0.5, true);
    for (const float spoilt : {NAN, INFINITY}) {
      const std::vector<fr::Tensor> masked = slopes_of(layer, input, weights, spoilt, true);
      for (const int i : {0, 1}) {
        double largest = 0;
        for (const double slope : numbers(clean[i])) largest = std::max(largest, std::abs(slope));
        EXPECT_TRUE(near(masked[i], numbers(clean[i]), 1e-4 * largest)) << spoilt;
      }
    }
    const Numbers poisoned = numbers(slopes_of(layer, input, weights, NAN, false)[1]);
    EXPECT_TRUE(std::ranges::any_of(poisoned, [](double slope) { return std::isnan(slope); }));
  }
}

class HalfSums : public testing::TestWithParam<fr::DType> {
 protected:
  fr::Graph g;
  fr::DType half = GetParam();
};
INSTANTIATE_TEST_SUITE_P(In, HalfSums, testing::Values(fr::f16, fr::bf16));

TEST_P(HalfSums, OfGradientsOverIterationsAndUsesAreThoseOfF32) {
  constexpr int kCount = 4096;  // adding 1 to it changes neither type
  const fr::Variable w = g.variable("w", {2}, 1, {.dtype = half});
  const fr::Value x = w.read();
  const fr::Value zero = fr::zeros(g, {2}, half);
  const fr::Value captured = repeat(kCount, zero, [&](const fr::Value& sum) { return sum + x; });
  const fr::Value indexed = repeat(
      kCount, zero, [&](const fr::Value& sum) { return sum + fr::gather(x, g.constant({1, 0})); });
  const auto carry = [&](const fr::Values& state, const fr::Values&) {
    return fr::Scanned{{state[0] + zero}, {state[0]}};
  };
  const fr::Value carried = fr::scan(carry, {}, {x}, {.length = kCount}).outputs[0];
  for (const fr::Value& y : {captured, indexed, carried, fr::concat(fr::Values(kCount, x), 0)}) {
    EXPECT_TRUE(near(evaluate(fr::gradients(y, {w})[0]), {kCount, kCount}, 0));
    EXPECT_TRUE(
        near(evaluate(fr::Optimizer::compute_gradients(fr::sum(y))[0].value), {kCount, kCount}, 0));
  }
}

TEST_P(HalfSums, OptimizersMoveAVariableAsTheyMoveOneOfF32) {
  const fr::Variable narrow = g.variable("narrow", {2}, 1, {.dtype = half});
  const fr::Variable wide = g.variable("wide", {2}, 1);
  const fr::Value slopes = g.constant({0x1p-13F, 512.0F});
  const fr::Value loss = fr::sum((fr::cast(narrow, fr::f32) + wide) * slopes);
  for (fr::Optimizer optimizer : std::vector<fr::Optimizer>{
           fr::Adam({.learning_rate = 1e-4}), fr::AdamW({.learning_rate = 1e-4}),
           fr::RmsProp({.learning_rate = 1e-4}),
           fr::RmsProp({.learning_rate = 1e-5, .momentum = 0.9}),
           fr::Sgd({.learning_rate = 1e-4, .momentum = 0.5, .clip_norm = 1})}) {
    const fr::Op train = optimizer.minimize(loss);
    fr::Session session(g);
    for (int step = 0; step < 300; ++step) session.run({}, {}, {train});
    EXPECT_LT(numbers(session.get(narrow))[1], 0.99);
    EXPECT_TRUE(near(session.get(narrow), numbers(session.get(wide).to(half)), 0));
    session.set(narrow, floats({4, 4}).to(half));
    session.run({}, {}, {train});
    EXPECT_TRUE(near(session.get(narrow), {4, 4}, 0.02));
  }
}

TEST(HalfGradients, TooSmallOrTooLargeForF16AreThoseOfF32) {
  for (const double factor : {1e-9, 1e9}) {
    fr::Graph g;
    const auto precision = fr::mixed_precision(g, fr::f16);
    const fr::Variable w = g.variable("w", {1, 1}, 0.5);
    const fr::Value y = repeat(2, fr::matmul(g.constant(column({3})), w),
                               [&](const fr::Value& h) { return fr::matmul(fr::relu(h), w); });
    // The derivative of 3w³.
    EXPECT_TRUE(
        near(evaluate(fr::gradients(fr::sum(y) * factor, {w})[0]), {2.25 * factor}, 1e-6 * factor));
  }
}

TEST(HalfGradients, ABatchThatNoScaleCanMendIsNotSkippedForEver) {
  fr::Graph g;
  const auto precision =
      fr::mixed_precision(g, fr::f16, {.initial = 64, .growth_interval = 2, .most_skips = 3});
  const fr::Value x = g.input("x", fr::f32, {1, 1});
  const fr::Op train = fr::Sgd({.learning_rate = 0}).minimize(fr::mean(fr::nn::dense(x, 1)));
  fr::Session session(g);
  const auto epoch = [&] {
    for (const float value : {1.0F, 1e6F, 1.0F, 1.0F})
      session.run({}, {{x, column({value})}}, {train});
  };
  for (int i = 0; i < 3; ++i) epoch();
  EXPECT_TRUE(fails_with(epoch, {"whatever the loss scale"}));
}

TEST(Edges, ASecondGradientKeepsTheMask) {
  fr::Graph g;
  const auto twice = [](const fr::Value& y, const fr::Value& x) {
    return evaluate(fr::gradients(fr::gradients(y, {x})[0], {x})[0]);
  };
  const fr::Value p = g.constant({4.0F, 0.0F, -1.0F});
  EXPECT_TRUE(near(twice(fr::select(p > 0, p * fr::log(p), 0), p), {0.25, 0, 0}));
  const fr::Value x = g.constant(column({1, NAN}));
  const fr::Value w = g.constant(column({2}));
  EXPECT_TRUE(near(twice(fr::select(fr::is_finite(x), fr::square(x * w), 0), w), {2}));
  const double y = std::tanh(2);
  EXPECT_TRUE(near(twice(fr::select(fr::is_finite(x), fr::tanh(fr::matmul(x, w)), 0), w),
                   {-2 * y * (1 - (y * y))}));
}

TEST(Edges, OfNormsWeightsLogitsAndAttention) {
  fr::Graph g;
  const fr::Value none = fr::zeros(g, {2});
  EXPECT_TRUE(near(evaluate(fr::gradients(fr::global_norm({none}), {none})[0]), {0, 0}));
  const fr::Value weights = g.constant({1.0F, 0.0F});
  const fr::Value mean = fr::nn::weighted_mean(g.constant({1.0F, 10.0F}), weights);
  EXPECT_TRUE(near(evaluate(fr::gradients(mean, {weights})[0]), {0, 9}));
  EXPECT_TRUE(near(
      evaluate(fr::nn::sigmoid_cross_entropy(g.constant({INFINITY, -INFINITY}), weights)), {0, 0}));
  const fr::Value padded = g.constant(column({1, NAN}));
  const fr::Value mask = g.constant(fr::Tensor({true, false}, {1, 2}));
  EXPECT_TRUE(
      near(evaluate(fr::nn::attention(fr::ones(g, {2, 1}), padded, padded, {mask})), {1, 1}));
}

TEST(Edges, ALoopsStateAddsUpItsGradientInF32ThroughAnyCheapOp) {
  using V = const fr::Value&;
  for (const Layer& step :
       std::vector<Layer>{[](V s, V r) { return s - -r; }, [](V s, V r) { return fr::relu(s + r); },
                          [](V s, V r) { return fr::select(r > 0, fr::reshape(s, {1}) + r, s); }}) {
    fr::Graph g;
    const fr::Value r = fr::ones(g, {1}, fr::bf16);
    const fr::Value start = fr::ones(g, {1}, fr::bf16);
    // Each step's state is also a term of the result, whose gradient by the start counts them.
    const fr::Value both = repeat(1024, fr::concat({start, start * 0}, 0), [&](V pair) {
      const fr::Value s = step(fr::slice(pair, 0, {0, 1}), r);
      return fr::concat({s, fr::slice(pair, 0, {1, 2}) + s}, 0);
    });
    EXPECT_TRUE(near(evaluate(fr::gradients(fr::slice(both, 0, {1, 2}), {start})[0]), {1024}));
  }
}

}  // namespace
