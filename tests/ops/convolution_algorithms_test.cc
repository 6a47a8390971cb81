// The CPU's products and convolutions at sizes that fill several tiles and blocks, against the
// plain f64 loops, which the op table checks.
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "tests/support.h"

namespace {

using Build = std::function<fr::Value(const fr::Value&, const fr::Value&)>;

/// The result and both gradients.
std::vector<fr::Tensor> results(const Build& build, const fr::Shape& a, const fr::Shape& b,
                                fr::DType dtype, fr::DType exact_in,
                                const fr::SessionOptions& options) {
  const auto given = [&](const fr::Shape& shape, unsigned seed) {
    return noise(shape, fr::f32, seed).to(exact_in).to(dtype);
  };
  fr::Graph g;
  const fr::Values inputs{g.input("a", dtype, a), g.input("b", dtype, b)};
  const fr::Value y = build(inputs[0], inputs[1]);
  fr::Values fetches = fr::gradients({y}, inputs, {g.constant(given(y.shape(), 3))});
  fetches.push_back(y);
  return fr::Session(g, options).run(fetches, {{inputs[0], given(a, 1)}, {inputs[1], given(b, 2)}});
}

/// Gives the ops that ran with the passes on.
std::set<std::string> check(const Build& build, const fr::Shape& a, const fr::Shape& b,
                            double precision) {
  SCOPED_TRACE(to_string(a) + " with " + to_string(b));
  std::map<fr::DType, std::vector<fr::Tensor>> expected;
  for (const fr::DType dtype : {fr::f32, fr::bf16})
    expected[dtype] = results(build, a, b, fr::f64, dtype, {.passes = fr::Passes::none()});
  const auto expect_with = [&](const fr::SessionOptions& options, double within,
                               fr::DType dtype = fr::f32) {
    const std::vector<fr::Tensor> actual = results(build, a, b, dtype, dtype, options);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      const Numbers wanted = numbers(expected[dtype][i]);
      EXPECT_TRUE(near(actual[i], wanted, within * std::ranges::max(wanted))) << "result " << i;
    }
  };
  const fr::Trace trace;
  for (const std::int64_t target :
       {HWY_AVX3, HWY_AVX2, HWY_SSE4, HWY_NEON, HWY_EMU128 | HWY_SCALAR}) {
    if ((hwy::SupportedTargets() & target) == 0) continue;
    SCOPED_TRACE(target);
    hwy::SetSupportedTargetsForTest(target);
    expect_with({.threads = 1, .trace = trace}, precision);
    expect_with({.threads = 3}, precision);
    expect_with({.threads = 2, .passes = fr::Passes::none()}, 5e-6);
    // Sums are taken in f32, so there is one rounding, to 8 bits.
    expect_with({.threads = 2}, 5e-3, fr::bf16);
    hwy::SetSupportedTargetsForTest(0);
  }
  std::set<std::string> ops;
  for (const fr::OpTotal& total : trace.totals()) ops.insert(total.op);
  return ops;
}

Build convolution(const fr::ConvOptions& options) {
  return [options](const fr::Value& x, const fr::Value& filter) {
    return fr::conv2d(x, filter, options);
  };
}

TEST(CpuProducts, WinogradsConvolutionsMatchPlainLoops) {
  struct Case {
    fr::Shape image;
    fr::Shape filter;
    fr::Padding padding;
  };
  for (const auto& [image, filter, padding] :
       std::vector<Case>{{{3, 15, 19, 33}, {3, 3, 33, 50}, fr::Padding::same},
                         {{2, 14, 18, 104}, {3, 3, 104, 40}, fr::Padding::valid},
                         {{2, 12, 12, 48}, {3, 3, 48, 48}, 3},
                         {{3, 17, 17, 72}, {1, 7, 72, 81}, fr::Padding::same},
                         {{3, 18, 16, 80}, {7, 1, 80, 72}, 2},
                         {{5, 16, 12, 64}, {3, 1, 64, 70}, fr::Padding::same},
                         {{4, 14, 14, 56}, {5, 5, 56, 64}, fr::Padding::same},
                         {{2, 16, 14, 40}, {3, 5, 40, 48}, fr::Padding::same}}) {
    const std::set<std::string> ops = check(convolution({.padding = padding}), image, filter, 2e-5);
    for (const char* op :
         {"conv2d_winograd", "conv2d_transpose_winograd", "conv2d_filter_gradient_winograd"})
      EXPECT_TRUE(ops.contains(op)) << op << " for " << filter;
  }
}

TEST(CpuProducts, DirectConvolutionsMatchPlainLoops) {
  check(convolution({.strides = 2, .padding = fr::Padding::same}), {3, 21, 18, 19}, {3, 3, 19, 37},
        5e-6);
  check(convolution({.strides = {3, 2}, .padding = 2, .dilations = 2}), {2, 20, 17, 5},
        {2, 3, 5, 16}, 5e-6);
  check(convolution({.strides = 2}), {2, 9, 10, 3}, {1, 1, 3, 7}, 5e-6);
  check(convolution({.padding = 1}), {2, 6, 5, 8}, {1, 1, 8, 16}, 5e-6);
  check(convolution({.strides = 2, .padding = 1}), {2, 2, 2, 8}, {1, 1, 8, 16}, 5e-6);
  check(convolution({}), {4, 14, 14, 80}, {1, 1, 80, 32}, 5e-6);
  check(convolution({.padding = fr::Padding::same}), {9, 28, 28, 1}, {3, 3, 1, 32}, 5e-6);
  check(convolution({}), {1, 5, 5, 600}, {1, 1, 600, 300}, 5e-6);
}

TEST(CpuProducts, DepthwiseConvolutionsMatchPlainLoops) {
  for (const std::int64_t channels : {7, 48, 81}) {
    for (const auto& [window, stride] : {std::pair(3, 1), {3, 2}, {5, 1}, {7, 2}, {2, 3}}) {
      check(convolution({.strides = stride, .padding = fr::Padding::same, .groups = channels}),
            {2, 13, 22, channels}, {window, window, 1, channels}, 5e-6);
    }
    check(convolution({.padding = 3, .dilations = 2, .groups = channels}), {1, 6, 5, channels},
          {3, 2, 1, channels}, 5e-6);
  }
}

TEST(CpuProducts, MatrixProductsMatchPlainLoops) {
  for (const auto& [m, k, n] :
       {std::array{33, 70, 9}, {700, 37, 48}, {40, 300, 1030}, {530, 260, 65}}) {
    for (const int flips : {0, 1, 2, 3}) {
      const fr::MatmulOptions options{flips % 2 == 1, flips / 2 == 1};
      check([&](const fr::Value& a, const fr::Value& b) { return fr::matmul(a, b, options); },
            options.transpose_a ? fr::Shape{k, m} : fr::Shape{m, k},
            options.transpose_b ? fr::Shape{n, k} : fr::Shape{k, n}, 5e-6);
    }
  }
}

}  // namespace
