// freshet::testing must pass what is right, and name the node that is wrong.
#include <algorithm>
#include <cmath>

#include "tests/support.h"

namespace {

using fr::testing::Case;

testing::AssertionResult says(const fr::testing::Result& result,
                              std::initializer_list<std::string> parts) {
  return fails_with(
      [&] {
        if (!result) throw fr::Error(result.failure);
      },
      parts);
}

/// `middle` between two layers, with dropout, a norm and a training step.
Case model(fr::Graph& g, const std::function<fr::Value(const fr::Value&)>& middle) {
  const fr::Value x = g.input("x", fr::f32, {-1, 4});
  fr::Value h =
      fr::nn::batch_norm(fr::nn::dense(x, 6, {.bias = false}), true, {.beta_initializer = 0.5});
  {
    const auto scope = g.scope("middle");
    h = middle(fr::nn::dropout(h, 0.25));
  }
  const fr::Value y = fr::nn::dense(fr::tanh(h), 2, {.bias_initializer = 0.5});
  return {{y},
          {{x, noise({7, 4})}},
          {fr::Sgd({.learning_rate = 0.1}).minimize(fr::mean(fr::square(y)))}};
}

TEST(Testing, PassesARightModel) {
  const auto build = [](fr::Graph& g) {
    return model(g, [](const fr::Value& h) { return fr::relu(h); });
  };
  fr::Graph g;
  const Case run = build(g);
  EXPECT_TRUE(holds(fr::testing::check_gradients(run)));
  EXPECT_TRUE(holds(fr::testing::check_everywhere(run)));
  EXPECT_TRUE(holds(fr::testing::check_precision(build, fr::bf16)));
  EXPECT_TRUE(holds(fr::testing::check_precision(build, fr::f16)));
}

TEST(Testing, PassesKinksCancellingGradientsAndLabelsAtTheirLimits) {
  const auto build = [](fr::Graph& g) {
    const fr::Value x = g.input("x", fr::f32, {-1, 8, 8, 3});
    const fr::Value labels = g.input("labels", fr::f32, {-1, 1});
    const fr::Value h = fr::relu(fr::nn::batch_norm(fr::nn::conv2d(x, 8, 3), true));
    const fr::Value logits =
        fr::nn::dense(fr::flatten(fr::max_pool(fr::relu(fr::nn::conv2d(h, 8, 3)), 2)), 1);
    const fr::Value loss = fr::mean(fr::nn::sigmoid_cross_entropy(logits, labels));
    return Case{{loss},
                {{x, noise({4, 8, 8, 3})}, {labels, column({0, 1, 1, 0})}},
                {fr::Adam().minimize(loss)}};
  };
  fr::Graph g;
  const Case run = build(g);
  EXPECT_TRUE(holds(fr::testing::check_gradients(run, {.most_elements = 8})));
  EXPECT_TRUE(holds(fr::testing::check_everywhere(run)));
  EXPECT_TRUE(holds(fr::testing::check_precision(build, fr::bf16)));
  EXPECT_TRUE(holds(fr::testing::check_precision(build, fr::f16)));
}

TEST(Testing, FindsWrongGradientsOfLargeAndSparseSources) {
  for (const double factor : {0.0, -1.0, 2.0, std::nan("")}) {
    fr::Graph g;
    const auto scaled = [&](const fr::Value& x) {
      return fr::custom_gradient({fr::stop_gradient(x)}, {x}, [=](const fr::Backward& b) {
        return fr::Values{b.gradients[0] * factor};
      })[0];
    };
    const fr::Value x = g.input("x", fr::f32, {-1});
    for (const fr::Value& y :
         {fr::sin(scaled(x)), fr::mean(fr::square(scaled(x))), fr::gather(scaled(x), 777)})
      EXPECT_FALSE(
          fr::testing::check_gradients({{y}, {{x, noise({100'000})}}}, {.most_elements = 2}))
          << factor;
  }
}

TEST(Testing, FindsWhatF16CannotHold) {
  for (const float value : {300.0F, 1e-4F}) {
    const auto build = [&](fr::Graph& g) {
      const fr::Value x = g.input("x", fr::f32, {1, 2});
      return Case{{fr::matmul(x, x, {.transpose_b = true})},
                  {{x, fr::Tensor({value, value}, {1, 2})}}};
    };
    EXPECT_TRUE(says(fr::testing::check_precision(build, fr::f16),
                     {"The first node that differs is matmul"}));
  }
}

TEST(Testing, NamesAWrongGradientRuleOrTheLoopAroundIt) {
  const auto wrong = [](const fr::Value& h) {
    return fr::custom_gradient({fr::sin(h)}, {h},
                               [](const fr::Backward& b) { return b.gradients; })[0];
  };
  fr::Graph g;
  EXPECT_TRUE(
      says(fr::testing::check_gradients(model(g, wrong)),
           {"input \"x\"", "first goes wrong at custom_gradient in \"middle\" (testing_test.cc"}));
  fr::Graph looped;
  EXPECT_TRUE(says(fr::testing::check_gradients(
                       model(looped, [&](const fr::Value& h) { return repeat(2, h, wrong); })),
                   {"first goes wrong at loop in \"middle\""}));
}

TEST(Testing, NamesAWrongShardingRuleAndAWrongKernel) {
  const auto centered = [](const fr::Forward& f) {
    return fr::Values{f.inputs[0] - fr::max(f.inputs[0])};
  };
  const auto kernel = [](float error) {
    return [error](const fr::Signature&) -> fr::Kernel {
      return [error](const fr::KernelContext& c) {
        const std::span<const float> x = c.input_tensor(0).data<float>();
        std::ranges::transform(
            x, c.output<float>(0),
            [most = std::ranges::max(x) + error](float each) { return each - most; });
      };
    };
  };
  static const fr::Primitive by_rows{.name = "by_rows",
                                     .decompose = centered,
                                     .split = [](const fr::Splits& s) { return s.along({0}, {0}); },
                                     .cpu = kernel(0)};
  static const fr::Primitive inexact{
      .name = "inexact", .decompose = centered, .cpu = kernel(0.01F)};
  fr::Graph g;
  EXPECT_TRUE(says(fr::testing::check_everywhere(
                       model(g, [](const fr::Value& h) { return fr::apply(by_rows, {h})[0]; })),
                   {"on two replicas", "The first node that differs is by_rows in \"middle\""}));
  fr::Graph other;
  EXPECT_TRUE(says(fr::testing::check_everywhere(
                       model(other, [](const fr::Value& h) { return fr::apply(inexact, {h})[0]; })),
                   {"decomposed", "The first node that differs is inexact"}));
}

TEST(Testing, NamesTheNodeThatSixteenBitsSpoil) {
  const auto build = [](fr::Graph& g) {
    return model(g, [](const fr::Value& h) { return (h + 1024) - 1024; });
  };
  EXPECT_TRUE(says(fr::testing::check_precision(build, fr::bf16),
                   {"The first node that differs is subtract in \"middle\""}));
}

TEST(Testing, RefusesACheckThatCouldNotFail) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {});
  EXPECT_TRUE(fails_with([] { return fr::testing::check_everywhere({}); }, {"nothing to check"}));
  EXPECT_TRUE(fails_with([&] { return fr::testing::check_gradients({{g.constant(1.0)}}); },
                         {"no fed float"}));
  EXPECT_TRUE(fails_with([&] { return fr::testing::check_gradients({{x > 0}, {{x, 1.0F}}}); },
                         {"fetches no float"}));
  EXPECT_TRUE(fails_with(
      [&] { return fr::testing::check_gradients({{x * 2}, {{x, 1.0F}}}, {.inputs = {x * 2}}); },
      {"one of the case's feeds"}));
  EXPECT_FALSE(fr::testing::check_close(std::int64_t{1} << 60, (std::int64_t{1} << 60) + 1, 1));
}

}  // namespace
