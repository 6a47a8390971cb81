// Replicas against one device, where terms of a sum behave otherwise than the sum.
#include <cmath>

#include "tests/support.h"

namespace {

class LikeOneDevice : public testing::TestWithParam<int> {
 protected:
  fr::Value fed(const fr::Tensor& tensor, int split_axis = 0) {
    feeds.push_back(
        {g.input("x", tensor.dtype(), tensor.shape(), {.split_axis = split_axis}), tensor});
    return feeds.back().input;
  }

  void expect(const fr::Value& value, const Numbers& expected) {
    EXPECT_TRUE(near(evaluate(value, feeds), expected, 0));
    EXPECT_TRUE(near(mirrored().run({value}, feeds)[0], expected, 0));
  }

  fr::Session mirrored() const { return fr::Session(g, {.strategy = replicas(GetParam())}); }

  fr::Graph g;
  fr::Feeds feeds;
};
INSTANTIATE_TEST_SUITE_P(On, LikeOneDevice, testing::Values(2, 3));

TEST_P(LikeOneDevice, TermsOf16BitSumsNeitherOverflowNorRound) {
  for (const auto& [dtype, large] : {std::pair{fr::f16, 40'000.0F}, {fr::bf16, 256.0F}}) {
    const fr::Value x = fed(column({large, large, 1, -large, -large, 0}).to(dtype));
    const fr::Value ones = fr::ones_like(x);
    const fr::Value bias = fr::ones(g, {1}, dtype);
    const fr::Value filter = fr::ones(g, {1, 1, 1, 1}, dtype);
    expect(fr::sum(x), {1});
    expect(fr::matmul(ones, x, {.transpose_a = true}), {1});
    expect(fr::scatter_add(fr::zeros(g, {1, 1}, dtype), fr::zeros(g, {6}, fr::i32), x), {1});
    expect(fr::gradients({ones + bias}, {bias}, {x})[0], {1});
    expect(fr::gradients(fr::conv2d(fr::reshape(x, {6, 1, 1, 1}), filter), {filter})[0], {1});
    expect(repeat(3, bias, [&](const fr::Value& total) { return total + (fr::sum(x) * 2); }), {7});
    expect(
        g.variable(to_string(dtype), {}, 1, {.dtype = dtype, .holding = fr::Holding::sync_on_read})
            .assign_add(fr::sum(x)),
        {2});
  }
  expect(fr::cast(fr::sum(fed(floats({40'000, 0, 40'000}).to(fr::f16))), fr::f32), {INFINITY});
}

TEST_P(LikeOneDevice, ASumOverZeroOrTimesInfinityIsInfinite) {
  const fr::Value total = fr::sum(fed(floats({3, -1, 0})));
  const fr::Variable kept = g.variable("kept", {}, 0, {.holding = fr::Holding::sync_on_read});
  const fr::Value zero = g.variable("zero", {}, 0).read();
  for (const fr::Value& scaled : {total / 0, total / zero, total * INFINITY, (1 / zero) * total}) {
    expect(kept.assign_add(scaled), {INFINITY});
    expect(scaled + fr::sum(fed(floats({1, 1, 1}))), {INFINITY});
  }
}

TEST_P(LikeOneDevice, AnErrorNamesThePositionInTheWholeBatch) {
  const fr::Tensor indices({0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 7, 0}, {3, 4});
  for (const int axis : {0, 1}) {
    const fr::Value bad = fed(indices, axis);
    const fr::Value table = g.constant(noise({2, 2}));
    for (const fr::Value& y : {fr::gather(table, bad), fr::matmul(fr::gather(table, bad), table),
                               fr::scatter_add(table, bad, 1),
                               fr::nn::softmax_cross_entropy(fed(noise({3, 4, 2}), axis), bad)})
      EXPECT_TRUE(fails_with([&] { mirrored().run({y}, feeds); },
                             {"7, at position 10, is outside [0, 2)"}));
  }
}

TEST_P(LikeOneDevice, CopiesOfAVariableStayEqualWhenNothingIsSplit) {
  const fr::Value ids = fr::cast(fr::abs(g.constant(noise({2, 8, 8}))) * 3, fr::i32);
  const fr::Value y = fr::nn::conv2d(fr::nn::conv2d(fr::nn::embedding(ids, 3, 4), 4, 3), 4, 3);
  const fr::Op train = fr::Adam().minimize(fr::mean(fr::square(y)));
  fr::Session session = mirrored();
  for (int step = 0; step < 5; ++step) session.run({}, {}, {train});
  for (const fr::Variable& variable : g.variables())
    EXPECT_EQ(numbers(session.get(variable, 0)), numbers(session.get(variable, 1)))
        << variable.name();
}

}  // namespace
