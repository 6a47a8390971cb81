// Composites of a user's own, and the promotion rule.
#include <algorithm>
#include <cmath>

#include "tests/support.h"

namespace {

struct Slope {
  double slope;
  FRESHET_FIELDS(slope)
};

fr::Values swish(const fr::Forward& f) {
  return {f.inputs[0] * fr::sigmoid(f.inputs[0] * f.get<Slope>().slope)};
}
double swish_of(double x) { return x / (1 + std::exp(-2 * x)); }

const fr::Primitive kPlain{.name = "swish", .decompose = swish};
const fr::Primitive kTuned{.name = "tuned_swish",
                           .decompose = swish,
                           .cpu = [](const fr::Signature& /*s*/) -> fr::Kernel {
                             return [](const fr::KernelContext& c) {
                               std::ranges::transform(
                                   c.input_tensor(0).data<float>(), c.output<float>(0),
                                   [](float x) { return static_cast<float>(swish_of(x)); });
                             };
                           },
                           .cpu_dtypes = {fr::f32},
                           .traits = {.pure = true}};

std::int64_t calls(const fr::Trace& trace, const std::string& op) {
  const std::vector<fr::OpTotal> totals = trace.totals();
  const auto total = std::ranges::find(totals, op, &fr::OpTotal::op);
  return total != totals.end() ? total->calls : 0;
}

TEST(Composites, NeedOnlyADecompositionInLoopsGradientsReplicasAndInitializers) {
  fr::Graph g;
  const auto apply = [](const fr::Value& h) { return fr::apply(kPlain, {h}, Slope{2})[0]; };
  const fr::Value x = g.input("x", fr::f64, {-1, 2});
  const fr::Variable w = g.variable("w", {}, apply(g.constant(1.0)), {.dtype = fr::f64});
  const fr::Value y = repeat(2, x * w, [&](const fr::Value& h) { return fr::recompute(apply, h); });
  EXPECT_EQ(y.shape(), fr::Shape({-1, 2}));
  const fr::Feeds feeds{{x, noise({5, 2}, fr::f64)}};
  Numbers expected = numbers(feeds[0].tensor);
  for (double& value : expected) value = swish_of(swish_of(value * swish_of(1)));
  EXPECT_TRUE(near(evaluate(y, feeds), expected, 1e-12));
  const fr::Value slope = fr::gradients(fr::sum(y), {x})[0];
  EXPECT_TRUE(holds(fr::testing::check_gradients({{y, slope}, feeds})));
  EXPECT_TRUE(holds(fr::testing::check_everywhere({{y, slope}, feeds})));
  fr::Session mirrored(g, {.strategy = replicas(2)});
  EXPECT_TRUE(mirrored.prepare({fr::sum(y)}, {x}).traffic({feeds[0].tensor}).gathers.empty());
}

TEST(Composites, TakeAKernelOnlyForItsDeviceAndDtypes) {
  for (const fr::DType dtype : {fr::f32, fr::f64}) {
    for (const bool decompose : {false, true}) {
      fr::Graph g;
      const fr::Value x = g.input("x", dtype, {-1});
      const fr::Trace trace;
      fr::Session session(g, {.trace = trace, .decompose = decompose});
      const fr::Value y = fr::apply(kTuned, {x}, Slope{2})[0] + fr::apply(kTuned, {x}, Slope{2})[0];
      EXPECT_TRUE(near(session.run({y}, {{x, floats({1, -2}).to(dtype)}})[0],
                       {2 * swish_of(1), 2 * swish_of(-2)}));
      EXPECT_EQ(calls(trace, "tuned_swish"),
                dtype == fr::f32 && !decompose && fr::gpu_count() == 0 ? 1 : 0);
    }
  }
}

TEST(Composites, WaitForTheirControlEdgesAndAreWaitedFor) {
  static const fr::Primitive checked{
      .name = "checked", .decompose = [](const fr::Forward& f) {
        return fr::Values{
            fr::with_dependencies({fr::assert_that(f.inputs[0] > 0, "not positive")}, f.inputs[0]),
            -f.inputs[0]};
      }};
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {});
  const fr::Variable count = g.variable("count", {}, 0.0F);
  const auto after = g.control_dependencies({count.assign_add(1)});
  const fr::Value y = fr::apply(checked, {x})[1];
  fr::Session session(g);
  session.run({}, {{x, 1.0F}}, {y});
  EXPECT_TRUE(
      fails_with([&] { session.run({y}, {{x, -1.0F}}); }, {"not positive", "composites_test.cc"}));
  EXPECT_TRUE(near(session.get(count), {1}));
}

TEST(Composites, RefuseStateEndlessDefinitionsAndWrongTypes) {
  fr::Graph g;
  const fr::Value x = g.constant({1.0F, 2.0F});
  static const fr::Primitive noisy{.name = "noisy", .decompose = [](const fr::Forward& f) {
                                     return fr::Values{fr::nn::dropout(f.inputs[0], 0.5)};
                                   }};
  EXPECT_TRUE(fails_with([&] { fr::apply(noisy, {x}); }, {"noisy", "inputs alone"}));
  const auto same = [](const fr::Signature& s) { return s.inputs; };
  static const fr::Primitive endless{
      .name = "endless", .infer = same, .decompose = [](const fr::Forward& f) {
        return fr::apply(endless, f.inputs);
      }};
  EXPECT_TRUE(
      fails_with([&] { evaluate(fr::apply(endless, {x})[0]); }, {"endless", "without end"}));
  EXPECT_TRUE(fails_with([&] { fr::gradients(fr::apply(endless, {x})[0], {x}); },
                         {"endless", "without end"}));
  static const fr::Primitive untyped{.name = "untyped", .decompose = [](const fr::Forward& f) {
                                       return fr::apply(untyped, f.inputs);
                                     }};
  EXPECT_TRUE(fails_with([&] { fr::apply(untyped, {x}); }, {"untyped", "without end"}));
  static const fr::Primitive wrong{
      .name = "wrong", .infer = same, .decompose = [](const fr::Forward& f) {
        return fr::Values{fr::sum(f.inputs[0])};
      }};
  EXPECT_TRUE(fails_with([&] { evaluate(fr::apply(wrong, {x})[0]); },
                         {"wrong", "does not give the types"}));
}

TEST(Composites, ComputeUnderMixedPrecisionAsTheirFunctionDoes) {
  static const fr::Primitive norm{
      .name = "norm", .decompose = [](const fr::Forward& f) {
        const fr::Value h = fr::matmul(f.inputs[0], f.inputs[0], {.transpose_b = true});
        return fr::Values{h * fr::rsqrt(fr::mean(h * h, -1, true) + 1e-8)};
      }};
  fr::Graph g;
  const auto policy = fr::mixed_precision(g, fr::f16);
  const fr::Value x = g.input("x", fr::f32, {-1, 2});
  fr::Values results;
  for (const fr::Value& y : {fr::apply(norm, {x})[0], norm.decompose({{}, {x}})[0]})
    results.insert(results.end(), {y, fr::gradients(y, {x})[0]});
  const std::vector<fr::Tensor> got =
      fr::Session(g).run(results, {{x, fr::Tensor({0.0F, 0.0F, 0.1F, 3.3F}, {2, 2})}});
  EXPECT_TRUE(near(got[0], {0, 0, 0, std::sqrt(2)}, 2e-3));
  EXPECT_TRUE(near(got[0], numbers(got[2]), 0));
  EXPECT_TRUE(near(got[1], numbers(got[3]), 0));
}

TEST(Composites, TheSoftmaxsDecompositionAddsUpInF32) {
  fr::Graph g;
  const fr::Value y = fr::max(fr::log_softmax(fr::zeros(g, {100'000}, fr::f16)));
  EXPECT_TRUE(near(fr::Session(g, {.decompose = true}).run({y})[0], {-std::log(1e5)}, 1e-2));
}

TEST(Promotion, WidensSixteenBitsBesideF32UnlessTheOpMixesThem) {
  const auto second = [](const fr::Forward& f) { return fr::Values{f.inputs[1]}; };
  static const fr::Primitive plain{.name = "plain", .decompose = second};
  static const fr::Primitive mixing{
      .name = "mixing", .decompose = second, .traits = {.mixes_dtypes = true}};
  fr::Graph g;
  const fr::Value wide = g.input("wide", fr::f32, {3});
  const fr::Value narrow = g.input("narrow", fr::bf16, {2});
  EXPECT_EQ(fr::apply(plain, {wide, narrow})[0].dtype(), fr::bf16);
  const auto policy = fr::mixed_precision(g, fr::bf16);
  EXPECT_EQ(fr::apply(plain, {wide, narrow})[0].dtype(), fr::f32);
  EXPECT_EQ(fr::apply(plain, {narrow, narrow})[0].dtype(), fr::bf16);
  EXPECT_EQ(fr::apply(mixing, {wide, narrow})[0].dtype(), fr::bf16);
  EXPECT_TRUE(fails_with([&] { return wide + narrow; }, {"cannot broadcast [3] with [2]"}));
}

}  // namespace
