// Packed weights that the session keeps, and products' epilogues.
#include <cmath>

#include "ops/cpu/products/gemm.h"
#include "tests/support.h"

namespace {

using fr::Value;

std::set<std::string> ops_of(const fr::Trace& trace) {
  std::set<std::string> ops;
  for (const fr::OpTotal& total : trace.totals()) ops.insert(total.op);
  return ops;
}

double largest_of(const Numbers& values) {
  return std::max(std::ranges::max(values), -std::ranges::min(values));
}

/// It has a product of each kind, with a norm or a bias after it.
class CpuKeptWeights : public testing::TestWithParam<fr::DType> {
 protected:
  static Value network(const Value& x) {
    const auto layer = [](const Value& h, std::int64_t window, std::int64_t groups = 1) {
      return fr::relu(fr::nn::batch_norm(fr::nn::conv2d(h, 32, window, {.groups = groups}), false));
    };
    const Value wide = layer(x, 1);
    const Value narrow = fr::nn::conv2d(layer(layer(wide, 3), 3, 32), 32, 1);
    return fr::nn::dense(fr::flatten(fr::relu(narrow + wide)), 24);
  }

  fr::Tensor other_value(const fr::Variable& variable, unsigned seed) const {
    fr::Tensor tensor = noise(variable.shape(), fr::f32, seed);
    for (float& each : tensor.mutable_data<float>())
      each = variable.shape().rank() == 1 ? 1 + (each / 2) : each / 8;
    return tensor;
  }

  /// Against a session that has the same variables and keeps nothing.
  testing::AssertionResult is_current(const fr::Tensor& result) {
    const Numbers expected = numbers(plain.run({y}, feeds)[0]);

    return near(result, expected, (GetParam() == fr::f32 ? 1e-4 : 2e-2) * largest_of(expected));
  }

  fr::Graph g;
  fr::ScopeGuard precision = fr::mixed_precision(g, GetParam());
  Value x = g.input("x", fr::f32, {-1, 16, 16, 6});
  Value y = network(x);
  fr::Feeds feeds{{x, noise({2, 16, 16, 6})}};
  fr::Session session{g, {.threads = 2}};
  fr::Session plain{g, {.passes = fr::Passes::none()}};
};
INSTANTIATE_TEST_SUITE_P(, CpuKeptWeights, testing::Values(fr::f32, fr::bf16));

TEST_P(CpuKeptWeights, LeaveARunOnlyItsProducts) {
  const fr::Trace trace;
  EXPECT_TRUE(is_current(session.run({y}, feeds, {}, {.trace = trace})[0]));
  std::set<std::string> others = ops_of(trace);
  for (const char* op : {"conv2d", "conv2d_winograd", "banded", "matmul", "reshape", "cast"})
    others.erase(op);
  EXPECT_EQ(others, std::set<std::string>());
  EXPECT_EQ(ops_of(trace).contains("conv2d_winograd"),
            GetParam() == fr::f32 || !fr::internal::cpu::gemm().has_pairs);
}

TEST_P(CpuKeptWeights, FollowAssignmentsSetsAndRestores) {
  const TemporaryFolder folder;
  const fr::Step step = session.prepare({y}, {x});
  const fr::Tensor first = step({feeds[0].tensor})[0];
  fr::save_checkpoint(plain, folder.path() + "/first");
  for (unsigned seed = 0; const fr::Variable& variable : g.variables()) {
    SCOPED_TRACE(variable.name());
    for (const bool assigns : {true, false}) {
      const Numbers before = numbers(step({feeds[0].tensor})[0]);
      const fr::Tensor value = other_value(variable, ++seed);
      for (fr::Session* each : {&session, &plain})
        assigns ? void(each->run({variable.assign(g.constant(value))}))
                : each->set(variable, value);
      const fr::Tensor after = step({feeds[0].tensor})[0];
      EXPECT_TRUE(is_current(after));
      EXPECT_NE(numbers(after), before);
    }
  }
  fr::load_checkpoint(session, folder.path() + "/first");
  EXPECT_EQ(numbers(step({feeds[0].tensor})[0]), numbers(first));
}

TEST_P(CpuKeptWeights, FollowTrainingAndGiveTheirVariablesBack) {
  session.run({y}, feeds);
  for (const fr::Variable& variable : g.variables())
    EXPECT_EQ(numbers(session.get(variable)), numbers(plain.get(variable)));
  const fr::Op train = fr::Sgd({.learning_rate = 1e-3}).minimize(fr::mean(fr::square(y - 1)));
  for (int round = 0; round < 3; ++round) {
    session.run({}, feeds, {train});
    for (const fr::Variable& variable : g.variables()) plain.set(variable, session.get(variable));
    EXPECT_TRUE(is_current(session.run({y}, feeds)[0]));
  }
}

TEST(CpuKeptWeight, ComesBackFromAnyPacking) {
  for (const fr::DType dtype : {fr::f32, fr::bf16}) {
    for (const std::int64_t depth : {5, 6}) {
      fr::Graph g;
      const auto weight = [&](const char* name, const fr::Shape& shape) {
        return g.variable(name, shape, noise(shape, dtype), {.dtype = dtype});
      };
      const Value x = g.input("x", dtype, {1, 4, 4, depth});
      const fr::Values outputs{fr::matmul(x, weight("a", {depth, 45})),
                               fr::matmul(x, weight("b", {45, depth}), {.transpose_b = true}),
                               fr::conv2d(x, weight("c", {2, 2, depth, 45})),
                               fr::conv2d_transpose(x, weight("d", {2, 2, 45, depth}))};
      fr::Session session(g);
      session.run(outputs, {{x, noise(x.shape(), dtype)}});
      for (const fr::Variable& variable : g.variables())
        EXPECT_EQ(numbers(session.get(variable)), numbers(noise(variable.shape(), dtype)));
    }
  }
}

TEST(CpuKeptWeight, FollowsFromLargeValuesThatAreFusedWithFeeds) {
  fr::Graph g;
  const fr::Shape shape{200, 200};
  const Value x = g.input("x", fr::f32, shape);
  const Value w = g.variable("w", shape, noise(shape));
  const Value large = fr::exp(w);
  const Value mixed = large * x;
  const Value flipped = fr::transpose(large, {1, 0});
  const fr::Values outputs{fr::matmul(mixed, w) + fr::max(flipped), flipped + x};
  const fr::Feeds feeds{{x, noise(shape, fr::f32, 2)}};
  const std::vector got = fr::Session(g).run(outputs, feeds);
  const std::vector wanted = fr::Session(g, {.passes = fr::Passes::none()}).run(outputs, feeds);
  for (std::size_t i = 0; i < got.size(); ++i)
    EXPECT_TRUE(near(got[i], numbers(wanted[i]), 1e-5 * largest_of(numbers(wanted[i]))));
}

TEST_P(CpuKeptWeights, TakeAtMostHalfAsMuchAgainAsTheWeightsForAnyNumberOfSizes) {
  constexpr std::size_t kWidest = sizeof(float) * 2 * 16 * 16 * 128;
  Value h = x;
  for (int i = 0; i < 24; ++i)
    h = fr::relu(fr::nn::conv2d(fr::relu(fr::nn::conv2d(h, 128, 1)), 128, 3));
  std::size_t weights = 0;
  for (const fr::Variable& variable : g.variables())
    weights += sizeof(float) * variable.shape().elements();
  session.get(g.variables().back());
  session.reset_peak_memory();
  for (const std::int64_t batch : {1, 2}) session.run({h}, {{x, noise({batch, 16, 16, 6})}});
  // A layer has its input and output, and Winograd's algorithm its filter and tiles.
  EXPECT_LE(session.memory().peak, (weights * 3 / 2) + (16 * kWidest));
}

TEST(CpuEpilogues, GiveWhatTheirNodesWould) {
  using Function = std::function<Value(const Value& y, const Value& column, const Value& other)>;
  const std::vector<std::pair<Function, bool>> cases{
      {[](auto& y, auto& v, auto& r) { return fr::clip((((y + v) - v * 3) * v) + v + r, -1, 2); },
       true},
      {[](auto& y, auto& v, auto& r) { return fr::relu(r + (y * 0.5) + v); }, true},
      {[](auto& y, auto& /*v*/, auto& /*r*/) { return fr::maximum(fr::minimum(y, 1), -1); }, true},
      {[](auto& y, auto& /*v*/, auto& /*r*/) { return fr::maximum(fr::minimum(y, -1), 1); }, false},
      {[](auto& y, auto& /*v*/, auto& /*r*/) { return fr::maximum(y, NAN); }, false},
      {[](auto& y, auto& v, auto& /*r*/) { return v - y; }, false},
      {[](auto& y, auto& v, auto& r) { return (y + r) * v; }, false},
      {[](auto& y, auto& v, auto& /*r*/) { return fr::relu(y) + v; }, false},
      {[](auto& y, auto& /*v*/, auto& r) { return y + fr::slice(r, -1, {0, 1}); }, false}};
  const std::vector<std::function<Value(const Value&)>> products{
      [](auto& x) { return fr::nn::dense(x, 37, {.bias = false}); },
      [](auto& x) { return fr::nn::conv2d(x, 37, 3, {.bias = false}); },
      [](auto& x) { return fr::nn::conv2d(x, 38, 3, {.groups = 38, .bias = false}); },
      [](auto& x) { return fr::nn::conv2d(x, 38, 3, {.groups = 2, .bias = false}); },
      [](auto& x) { return fr::nn::conv2d_transpose(x, 37, 3, {.strides = 2, .bias = false}); },
      [](auto& x) { return fr::matmul(x, x, {.transpose_b = true}); }};
  for (const fr::DType dtype : {fr::f32, fr::bf16}) {
    for (std::size_t i = 0; i < cases.size() * products.size(); ++i) {
      SCOPED_TRACE(i);
      const auto& [function, is_whole] = cases[i % cases.size()];
      fr::Graph g;
      const auto precision = fr::mixed_precision(g, dtype);
      fr::Feeds feeds;
      const auto fed = [&](const fr::Shape& shape) {
        feeds.push_back({g.input("x", dtype, shape), noise(shape, dtype, feeds.size())});
        return feeds.back().input;
      };
      const Value y = products[i / cases.size()](fed({2, 9, 10, 38}));
      fr::Tensor images = noise({2, 9, 10, 38});
      images.mutable_data<float>()[100] = NAN;
      feeds[0].tensor = images.to(dtype);
      const Value column = fed({y.shape()[-1]});
      const Value result = function(y, column, fed(y.shape()));
      const fr::Trace trace;
      const Numbers expected =
          numbers(fr::Session(g, {.passes = fr::Passes::none()}).run({result}, feeds)[0]);
      EXPECT_TRUE(near(fr::Session(g).run({result}, feeds, {}, {.trace = trace})[0], expected,
                       dtype == fr::f32 ? 1e-4 : 0.13));
      std::size_t bytes = 0;
      for (const fr::OpTotal& total : trace.totals())
        bytes += total.op == "reshape" ? 0 : total.bytes;
      EXPECT_EQ(bytes < 1.5 * static_cast<double>(expected.size() * size_of(dtype)), is_whole);
    }
  }
}

TEST(CpuBands, GiveWhatTheirLayersWould) {
  for (const fr::DType dtype : {fr::f32, fr::bf16}) {
    for (const auto& [window, stride] : {std::pair(3, 1), {3, 2}, {5, 2}, {4, 1}, {7, 3}}) {
      for (const bool pads : {true, false}) {
        const fr::Padding padding = pads ? fr::Padding::same : fr::Padding::valid;
        fr::Graph g;
        const auto precision = fr::mixed_precision(g, dtype);
        const Value x = g.input("x", dtype, {-1, -1, -1, 12});
        Value y = fr::relu(fr::nn::conv2d(x, 70, 1));
        y = fr::nn::conv2d(y, 70, window, {.strides = stride, .padding = padding, .groups = 70});
        y = fr::nn::conv2d(fr::clip(y, 0, 6), 12, 1);
        if (stride == 1 && pads) y = y + x;
        fr::Session plain(g, {.passes = fr::Passes::none()});
        for (const int threads : {1, 3}) {
          fr::Session session(g, {.threads = threads});
          for (const fr::Shape& shape : {fr::Shape{1, 71, 60, 12}, {2, 44, 9, 12}, {3, 7, 8, 12}}) {
            SCOPED_TRACE(testing::Message() << shape << window << stride << threads);
            const fr::Feeds feeds{{x, noise(shape, dtype)}};
            const Numbers expected = numbers(plain.run({y}, feeds)[0]);
            const fr::Trace trace;
            EXPECT_TRUE(near(session.run({y}, feeds, {}, {.trace = trace})[0], expected,
                             (dtype == fr::f32 ? 1e-5 : 3e-2) * largest_of(expected)));
            EXPECT_TRUE(ops_of(trace).contains("banded"));
          }
        }
      }
    }
  }
}

TEST(CpuMoments, KeepASmallVarianceBesideALargeMeanAndSpoilOnlyOneChannel) {
  constexpr std::int64_t kRows = 1001;
  constexpr std::int64_t kChannels = 19;
  fr::Graph g;
  const Value x = g.input("x", fr::f32, {kRows, kChannels});
  const Value y = fr::nn::batch_norm(x, true, {.epsilon = 1e-5});
  fr::Tensor given = noise(x.shape());
  const std::span<float> values = given.mutable_data<float>();
  for (std::int64_t row = 0; row < kRows; ++row) values[(row * kChannels) + 2] += 1000;
  values[3] = INFINITY;
  values[(700 * kChannels) + 4] = NAN;
  Numbers expected(values.size());
  for (std::int64_t k = 0; k < kChannels; ++k) {
    double mean = 0;
    double variance = 0;
    for (auto i = k; i < given.size(); i += kChannels) mean += values[i] / double{kRows};
    for (auto i = k; i < given.size(); i += kChannels)
      variance += std::pow(values[i] - mean, 2) / kRows;
    for (auto i = k; i < given.size(); i += kChannels)
      expected[i] = (values[i] - mean) / std::sqrt(variance + 1e-5);
  }
  const fr::Trace trace;
  // Numbers near 1,000 are 6e-5 apart.
  EXPECT_TRUE(near(fr::Session(g).run({y}, {{x, given}}, {}, {.trace = trace})[0], expected, 5e-4));
  EXPECT_TRUE(ops_of(trace).contains("moments"));
}

TEST(CpuFusedSums, TakeNoWideCopyAndDoNotDependOnTheThreads) {
  for (const fr::DType dtype : {fr::f32, fr::bf16, fr::f64}) {
    for (const std::int64_t columns : {17, 64, 2100}) {
      fr::Graph g;
      const Value x = g.input("x", dtype, {3, 301, columns + 1});
      const Value part = fr::cast(fr::slice(x, 2, {1}), dtype == fr::f64 ? dtype : fr::f32);
      const fr::Values sums{fr::sum(part, {0, 1}), fr::sum(part * part, {0, 1}, true)};
      const fr::Tensor given = noise(x.shape(), dtype);
      std::array expected{Numbers(columns), Numbers(columns)};
      for (std::int64_t i = 0; const double each : numbers(given)) {
        const std::int64_t column = (i++ % (columns + 1)) - 1;
        if (column < 0) continue;
        expected[0][column] += each;
        expected[1][column] += each * each;
      }
      fr::Session session(g, {.threads = 3});
      const auto results = session.run(sums, {{x, given}});
      const auto alone = fr::Session(g, {.threads = 1}).run(sums, {{x, given}});
      for (const std::size_t i : {0, 1}) {
        EXPECT_TRUE(near(results[i], expected.at(i), 2e-4));
        EXPECT_EQ(numbers(results[i]), numbers(alone[i]));
      }
      EXPECT_LT(session.memory().peak, given.bytes().size() / 2);
    }
  }
}

}  // namespace
