// Runs every check on every row of the op table, and checks that the table leaves no primitive out.
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "autodiff/reverse/reverse.h"
#include "core/build/builder.h"
#include "core/build/inference.h"
#include "core/ir/liveness.h"
#include "ops/defs/registry.h"
#include "tests/ops/op_table.h"
#include "tests/support.h"

namespace op_table {

namespace {

/// When the inputs' sizes become known.
enum class Known : std::uint8_t { at_build, at_plan, at_run };

ref::Array to_array(const fr::Tensor& tensor) {
  return {{tensor.shape().begin(), tensor.shape().end()}, numbers(tensor)};
}

/// A row's graph and feeds. Replicas split the inputs along the axis `sharding`, or the last that
/// they have, or get them as partial sums.
struct Instance {
  Instance(const std::vector<Input>& specs, const Build& build, fr::DType dtype, Known known,
           int sharding = 0)
      : known(known), sharding(sharding) {
    for (const Input& spec : specs) {
      const fr::Tensor tensor = make_tensor(spec, dtype, inputs.size());
      arrays.push_back(to_array(tensor));
      if (!spec.dtype && spec.values.empty()) smooth.push_back(inputs.size());
      feed_of.push_back(feeds.size());
      inputs.push_back(fed(tensor));
    }
    output = build(inputs);
  }

  fr::Value fed(const fr::Tensor& tensor) {
    const fr::Shape& shape = tensor.shape();
    const fr::Shape unknown(std::vector<std::int64_t>(shape.rank(), -1));
    fr::Value input = graph.input("x", tensor.dtype(), known == Known::at_build ? shape : unknown,
                                  {.split_axis = std::clamp(sharding, -1, shape.rank() - 1)});
    feeds.push_back({input, tensor});
    if (sharding == fr::Sharding::kPartial && fr::is_float(tensor.dtype()) &&
        shape.rank() < fr::Shape::kMaxRank)
      input = fr::sum(fr::as_batch(fr::stack({input * 0.25, input * 0.5, input * 0.25})), 0);
    if (known != Known::at_run) return input;
    fr::Sizes sizes;
    feeds.push_back({graph.input("zero", fr::i64, {}), std::int64_t{0}});
    for (const std::int64_t size : shape) sizes.emplace_back(feeds.back().input + size);
    return fr::reshape(input, sizes);
  }

  std::vector<fr::Tensor> run(const fr::Values& fetches, int threads = 1) const {
    return fr::Session(graph, {.threads = threads, .deterministic = threads > 1})
        .run(fetches, feeds);
  }

  /// The gradients of `ys` for the smooth inputs, under random upstream gradients.
  fr::Values gradients(const fr::Values& ys, const std::vector<fr::Tensor>& upstream) {
    fr::Values seeds;
    fr::Values sources;
    for (std::size_t i = 0; i < ys.size(); ++i) seeds.push_back(fed(upstream[i].to(ys[i].dtype())));
    for (const std::size_t input : smooth) sources.push_back(inputs[input]);
    return fr::gradients(ys, sources, seeds);
  }

  Known known;
  int sharding;
  fr::Graph graph;
  fr::Feeds feeds;
  fr::Values inputs;
  ref::Arrays arrays;
  std::vector<std::size_t> smooth;
  std::vector<std::size_t> feed_of;
  fr::Value output;
};

/// Rounding errors are relative to the largest terms, so the tolerance is for the largest value, or
/// for `terms` if larger ones are known to have cancelled.
testing::AssertionResult matches(const fr::Tensor& actual, const ref::Array& expected,
                                 double precision, double terms = 0) {
  return holds(fr::testing::check_close(actual, {expected.data, expected.shape}, precision, terms));
}

double precision_of(fr::DType dtype) {
  if (dtype == fr::f64) return 1e-11;
  if (dtype == fr::f32) return 5e-6;
  return dtype == fr::f16 ? 3e-3 : 2.4e-2;
}

/// Checks `gradients` against central differences of `objective`, at every element of small inputs.
/// A large one has too many near a kink; those rows compare f32 with f64 and thread counts instead.
void expect_derivatives(const Instance& instance, const std::vector<fr::Tensor>& gradients,
                        const std::function<double(const ref::Arrays&)>& objective) {
  constexpr double kStep = 1e-6;
  ref::Arrays inputs = instance.arrays;
  // The differences have rounding errors of their own, even where the derivative is zero.
  const double rounding = 1e-14 * std::max(std::abs(objective(inputs)), 1.0) / kStep;
  for (std::size_t k = 0; k < gradients.size(); ++k) {
    ref::Array& input = inputs[instance.smooth[k]];
    ref::Array expected = input;
    for (std::size_t i = 0; i < input.data.size(); ++i) {
      const double middle = input.data[i];
      input.data[i] = middle + kStep;
      const double above = objective(inputs);
      input.data[i] = middle - kStep;
      expected.data[i] = (above - objective(inputs)) / (2 * kStep);
      input.data[i] = middle;
    }
    EXPECT_TRUE(matches(gradients[k], expected, 1e-6, rounding / 1e-6))
        << "input " << instance.smooth[k];
  }
}

bool is_small(const Instance& instance, const ref::Array& output) {
  return output.data.size() <= 1000 &&
         std::ranges::all_of(instance.arrays,
                             [](const ref::Array& x) { return x.data.size() <= 1000; });
}

void for_each_row(const std::function<void(const Row&)>& check) {
  for (const Row& row : table().rows) {
    SCOPED_TRACE(row.name);
    EXPECT_NO_THROW(check(row));
  }
}

/// Calls `check` for the rows that have gradients and finite values, with an upstream gradient.
void for_each_differentiable_row(
    const std::function<void(const Row&, const fr::Tensor&, bool small)>& check) {
  for_each_row([&](const Row& row) {
    const Instance instance(row.inputs, row.build, fr::f64, Known::at_build);
    if (instance.smooth.empty() || !fr::is_float(instance.output.dtype())) return;
    const ref::Array output = to_array(instance.run({instance.output})[0]);
    if (!std::isfinite(ref::total(output.data))) return;
    check(row, noise(output.shape, fr::f64), is_small(instance, output));
  });
}

void expect_reference_values(const Row& row, fr::DType dtype,
                             std::initializer_list<Known> variants) {
  std::optional<ref::Array> expected;
  for (const Known known : variants) {
    const Instance instance(row.inputs, row.build, dtype, known);
    if (!expected) expected = row.expected(instance.arrays);
    EXPECT_TRUE(matches(instance.run({instance.output})[0], *expected, precision_of(dtype)))
        << "sizes known " << static_cast<int>(known);
    if (instance.output.shape().known()) {
      EXPECT_EQ(to_string(instance.output.shape()), to_string(fr::Shape(expected->shape)));
    }
  }
}

class ForwardInEachDtype : public testing::TestWithParam<fr::DType> {};

TEST_P(ForwardInEachDtype, MatchesTheReference) {
  for_each_row([](const Row& row) {
    expect_reference_values(row, GetParam(), {Known::at_build, Known::at_plan, Known::at_run});
  });
}

INSTANTIATE_TEST_SUITE_P(OpTable, ForwardInEachDtype,
                         testing::Values(fr::f64, fr::f32, fr::f16, fr::bf16),
                         [](const auto& info) { return std::string(to_string(info.param)); });

/// The gradients, if there are any, and then the output.
fr::Values all_results(Instance& instance) {
  fr::Values fetches;
  if (fr::is_float(instance.output.dtype()))
    fetches =
        instance.gradients({instance.output}, {noise(instance.run({instance.output})[0].shape())});
  fetches.push_back(instance.output);
  return fetches;
}

TEST(OpTable, ValuesAndGradientsAreTheSameWithoutPasses) {
  for_each_row([](const Row& row) {
    Instance instance(row.inputs, row.build, fr::f32, Known::at_plan);
    const fr::Values fetches = all_results(instance);
    const fr::SessionOptions plain{.threads = 1, .passes = fr::Passes::none()};
    EXPECT_TRUE(
        matches(fr::Session(instance.graph, plain).run({instance.output}, instance.feeds)[0],
                row.expected(instance.arrays), precision_of(fr::f32)));
    EXPECT_TRUE(holds(fr::testing::check_same({fetches, instance.feeds}, {.threads = 1}, plain,
                                              precision_of(fr::f32))));
  });
}

TEST(OpTable, CompositesKernelsAndRulesMatchTheirDecompositions) {
  for_each_row([](const Row& row) {
    Instance instance(row.inputs, row.build, fr::f64, Known::at_plan);
    const fr::Values fetches = all_results(instance);
    EXPECT_TRUE(holds(fr::testing::check_same(
        {fetches, instance.feeds}, {.threads = 1}, {.threads = 1, .decompose = true},
        precision_of(instance.output.dtype() == fr::f32 ? fr::f32 : fr::f64))));
  });
}

/// How many kernels compute those values, for each op that is pure.
std::map<std::string, std::int64_t> pure_calls(const Instance& instance,
                                               const fr::Values& fetches) {
  const fr::Trace trace;
  fr::Passes simplify = fr::Passes::none();
  simplify.simplify = true;
  fr::Session(instance.graph, {.threads = 1, .passes = simplify, .trace = trace})
      .run(fetches, instance.feeds);
  std::map<std::string, std::int64_t> calls;
  for (const fr::OpTotal& total : trace.totals()) {
    const auto& records = fr::internal::library_ops().by_name();
    if (records.contains(total.op) && records.at(total.op)->traits.pure)
      calls[total.op] = total.calls;
  }
  return calls;
}

TEST(OpTable, EqualNodesMerge) {
  for_each_row([](const Row& row) {
    const Instance instance(row.inputs, row.build, fr::f32, Known::at_plan);
    const fr::Value again = row.build(instance.inputs);
    const fr::internal::GraphState& graph = fr::internal::graph_of(instance.graph);
    // Each build has variables, random bits and frames of its own.
    const auto is_own = [](const fr::internal::Node& node) {
      return node.role == fr::internal::Role::variable ||
             node.role == fr::internal::Role::random_key || is_construct(node);
    };
    if (std::ranges::any_of(graph.nodes, is_own)) return;
    EXPECT_EQ(pure_calls(instance, {instance.output, again}),
              pure_calls(instance, {instance.output}));
  });
}

TEST(OpTable, AttributesAreReadBackFromTheirText) {
  for_each_row([](const Row& row) {
    Instance instance(row.inputs, row.build, fr::f32, Known::at_plan);
    all_results(instance);
    for (const fr::internal::Node& node : fr::internal::graph_of(instance.graph).nodes) {
      if (node.primitive == nullptr || node.primitive->name == "custom_gradient") continue;
      const fr::Primitive& record = *fr::internal::library_ops().by_name().at(node.primitive->name);
      const fr::Attributes read = record.attributes.parse(node.attributes.text());
      EXPECT_TRUE(read == node.attributes) << record.name << " " << node.attributes.text();
      EXPECT_EQ(read.hash(), node.attributes.hash());
      EXPECT_EQ(fr::internal::infer(record, {read, signature_of(node).inputs}), node.types);
    }
  });
}

/// The feeds with each size above 1 changed, in the same way wherever it is.
fr::Feeds resized(fr::Feeds feeds, std::int64_t factor, std::int64_t more) {
  for (fr::Feed& feed : feeds) {
    fr::Shape shape;
    for (const std::int64_t size : feed.tensor.shape())
      shape.push_back(size > 1 ? (size * factor) + more : size);
    const Numbers old = numbers(feed.tensor);
    Numbers values(shape.elements());
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = old[i % old.size()];
    feed.tensor = fr::Tensor(values, shape).to(feed.tensor.dtype());
  }
  return feeds;
}

TEST(OpTable, APlanThatWasMadeForOtherSizesGivesTheSameBits) {
  int reused = 0;
  for_each_row([&](const Row& row) {
    for (const int count : {1, 2}) {
      Instance instance(row.inputs, row.build, fr::f32, Known::at_plan);
      if (!is_small(instance, {})) return;
      const fr::Values fetches = all_results(instance);
      const fr::SessionOptions options{.strategy = count > 1 ? replicas(count) : fr::Strategy(),
                                       .threads = 1,
                                       .deterministic = true};
      fr::Session session(instance.graph, options);
      for (const auto& [factor, more] : {std::pair(1, 2), {2, 0}}) {
        fr::Values inputs;
        std::vector<fr::Tensor> tensors;
        for (const fr::Feed& feed : resized(instance.feeds, factor, more)) {
          inputs.push_back(feed.input);
          tensors.push_back(feed.tensor);
        }
        session.prepare(fetches, inputs).traffic(tensors);  // plans, and runs nothing
      }
      const std::size_t plans = session.plans_made();
      const std::vector<fr::Tensor> actual = session.run(fetches, instance.feeds);
      reused += session.plans_made() == plans ? 1 : 0;
      const std::vector<fr::Tensor> expected =
          fr::Session(instance.graph, options).run(fetches, instance.feeds);
      for (std::size_t k = 0; k < fetches.size(); ++k)
        EXPECT_TRUE(holds(fr::testing::check_close(actual[k], expected[k], 0)))
            << count << " replicas, fetch " << k;
    }
  });
  EXPECT_GT(reused, std::ssize(table().rows));
}

TEST(OpTable, NarrowerInstructionSetsMatchTheReference) {
  for (const std::int64_t target : {HWY_AVX2, HWY_SSE4, HWY_EMU128 | HWY_SCALAR}) {
    if ((hwy::SupportedTargets() & target) == 0) continue;
    SCOPED_TRACE(target);
    hwy::SetSupportedTargetsForTest(target);
    for_each_row([](const Row& row) { expect_reference_values(row, fr::f32, {Known::at_build}); });
    hwy::SetSupportedTargetsForTest(0);
  }
}

TEST(OpTable, GradientsMatchFiniteDifferencesOfTheReference) {
  for_each_differentiable_row([](const Row& row, const fr::Tensor& upstream, bool small) {
    if (!small) return;
    const ref::Array weights = to_array(upstream);
    for (const Known known : {Known::at_build, Known::at_plan, Known::at_run}) {
      Instance instance(row.inputs, row.build, fr::f64, known);
      expect_derivatives(
          instance, instance.run(instance.gradients({instance.output}, {upstream})),
          [&](const ref::Arrays& inputs) { return ref::dot(row.expected(inputs), weights); });
    }
  });
}

TEST(OpTable, SecondGradientsMatchFiniteDifferencesOfTheFirst) {
  for_each_differentiable_row([](const Row& row, const fr::Tensor& upstream, bool small) {
    if (!small) return;
    Instance instance(row.inputs, row.build, fr::f64, Known::at_plan);
    // The square makes the upstream gradient depend on the inputs, which tests linear rules too.
    const fr::Values first = instance.gradients({fr::square(instance.output)}, {upstream});
    fr::testing::GradientOptions options{
        .tolerance = 1e-6, .most_elements = 1000, .session = {.threads = 1}};
    for (const std::size_t i : instance.smooth)
      options.inputs.push_back(instance.feeds[instance.feed_of[i]].input);
    EXPECT_TRUE(holds(fr::testing::check_gradients({first, instance.feeds}, options)));
  });
}

TEST(OpTable, GradientsInF32MatchThoseInF64) {
  for_each_differentiable_row([](const Row& row, const fr::Tensor& upstream, bool /*small*/) {
    Instance narrow(row.inputs, row.build, fr::f32, Known::at_build);
    Instance wide(row.inputs, row.build, fr::f64, Known::at_build);
    for (const std::size_t i : wide.smooth)
      wide.feeds[i].tensor = narrow.feeds[i].tensor.to(fr::f64);
    const std::vector<fr::Tensor> actual =
        narrow.run(narrow.gradients({narrow.output}, {upstream}));
    const std::vector<fr::Tensor> expected = wide.run(wide.gradients({wide.output}, {upstream}));
    for (std::size_t k = 0; k < actual.size(); ++k)
      EXPECT_TRUE(matches(actual[k], to_array(expected[k]), 2e-5)) << "input " << k;
  });
}

class GradientsIn16Bits : public testing::TestWithParam<fr::DType> {};
INSTANTIATE_TEST_SUITE_P(OpTable, GradientsIn16Bits, testing::Values(fr::f16, fr::bf16),
                         [](const auto& info) { return std::string(to_string(info.param)); });

TEST_P(GradientsIn16Bits, MatchThoseInF64) {
  for_each_differentiable_row([](const Row& row, const fr::Tensor& exact, bool /*small*/) {
    const fr::Tensor upstream = exact.to(GetParam());
    Instance narrow(row.inputs, row.build, GetParam(), Known::at_build);
    Instance wide(row.inputs, row.build, fr::f64, Known::at_build);
    for (const std::size_t i : wide.smooth)
      wide.feeds[i].tensor = narrow.feeds[i].tensor.to(fr::f64);
    const std::vector<fr::Tensor> expected = wide.run(wide.gradients({wide.output}, {upstream}));
    // An upstream gradient of one sign shows how large the terms are that may cancel.
    const fr::Tensor steady(Numbers(exact.size(), 0.5), exact.shape());
    double terms = 0;
    for (const fr::Tensor& gradient : wide.run(wide.gradients({wide.output}, {steady}))) {
      for (const double term : numbers(gradient)) terms = std::max(terms, std::abs(term));
    }
    // Only under loss scaling do f16 rules compute in f16.
    fr::internal::GraphState& graph = fr::internal::graph_of(narrow.graph);
    fr::internal::Ports sources;
    for (const std::size_t i : narrow.smooth)
      sources.push_back(fr::internal::port_of(narrow.inputs[i]));
    const fr::Values scaled = differentiate(
        graph, {narrow.output}, {narrow.fed(upstream.to(narrow.output.dtype()))}, sources, true);
    const fr::Values plain = narrow.gradients({narrow.output}, {upstream});
    for (std::size_t k = 0; k < expected.size(); ++k) {
      for (const fr::Tensor& actual :
           narrow.run({plain[k], scaled[k].defined() ? scaled[k] : plain[k]}))
        EXPECT_TRUE(matches(actual, to_array(expected[k]), precision_of(GetParam()), terms))
            << "input " << k;
    }
  });
}

TEST(OpTable, ZerosDoNotPassForSmallValues) {
  const fr::Tensor zeros(fr::bf16, {700});
  EXPECT_FALSE(matches(zeros, {{700}, Numbers(700, 1.0 / 700)}, precision_of(fr::bf16)));
}

TEST(OpTable, SeveralThreadsMatchOneAndRepeatTheirBits) {
  for_each_row([](const Row& row) {
    Instance instance(row.inputs, row.build, fr::f32, Known::at_build);
    const fr::Values fetches = all_results(instance);
    EXPECT_TRUE(holds(fr::testing::check_same({fetches, instance.feeds},
                                              {.threads = 4, .deterministic = true}, {.threads = 1},
                                              precision_of(fr::f32))));
    const std::vector<fr::Tensor> several = instance.run(fetches, 4);
    const std::vector<fr::Tensor> again = instance.run(fetches, 4);
    for (std::size_t k = 0; k < fetches.size(); ++k) {
      EXPECT_TRUE(std::ranges::equal(several[k].bytes(), again[k].bytes())) << "fetch " << k;
    }
  });
}

class OnReplicas : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(OpTable, OnReplicas, testing::Values(2, 3, 5));

/// Some of the splits run without passes.
fr::SessionOptions on_replicas(int count, int axis) {
  return {.strategy = replicas(count),
          .threads = 1,
          .passes = axis == 1 ? fr::Passes::none() : fr::Passes()};
}

TEST_P(OnReplicas, ValuesAndGradientsMatchOneDevice) {
  for_each_row([](const Row& row) {
    int axes = 1;
    for (const Input& input : row.inputs)
      axes = std::max(axes, static_cast<int>(input.shape.size()));
    for (int axis = -1; axis < axes; ++axis) {
      const Known known = (axis + GetParam()) % 2 == 0 ? Known::at_build : Known::at_plan;
      Instance instance(row.inputs, row.build, fr::f64, known,
                        axis < 0 ? fr::Sharding::kPartial : axis);
      const ref::Array output = to_array(instance.run({instance.output})[0]);
      if (axis != 0 && !(is_small(instance, output) && std::isfinite(ref::total(output.data))))
        continue;
      fr::Values fetches;
      if (fr::is_float(instance.output.dtype()))
        fetches = instance.gradients({instance.output}, {noise(output.shape)});
      fetches.push_back(instance.output);
      const std::vector<fr::Tensor> one = instance.run(fetches);
      const std::vector<fr::Tensor> several =
          fr::Session(instance.graph, on_replicas(GetParam(), axis)).run(fetches, instance.feeds);
      for (std::size_t k = 0; k < fetches.size(); ++k) {
        const fr::DType dtype = fr::is_float(one[k].dtype()) ? one[k].dtype() : fr::f64;
        EXPECT_TRUE(matches(several[k], to_array(one[k]), precision_of(dtype)))
            << "axis " << axis << ", fetch " << k;
      }
    }
  });
}

TEST(OpTable, BadArgumentsGiveErrorsThatNameTheCallersLine) {
  for (const BadRow& row : table().bad_rows) {
    const auto attempt = [&](Known known) {
      return [&row, known] {
        const Instance instance(row.inputs, row.build, fr::f32, known);
        instance.run({instance.output});
      };
    };
    EXPECT_TRUE(fails_with(attempt(Known::at_build), {row.message, "_rows.cc:"})) << row.name;
    EXPECT_TRUE(fails_with(attempt(Known::at_plan), {"_rows.cc:"})) << row.name;
    EXPECT_TRUE(fails_with(attempt(Known::at_run), {"_rows.cc:"})) << row.name;
  }
}

TEST(OpTable, EveryPrimitiveHasARowAndAGradientOrAMark) {
  std::set<std::string> tested;
  for_each_row([&](const Row& row) {
    const Instance instance(row.inputs, row.build, fr::f32, Known::at_plan);
    const fr::internal::GraphState& graph = fr::internal::graph_of(instance.graph);
    const std::vector<bool> needed =
        needed_by(graph, {fr::internal::port_of(instance.output).node}, fr::internal::Edges::data);
    for (const fr::internal::Node& node : graph.nodes) {
      if (!needed[node.id] || node.primitive == nullptr) continue;
      tested.insert(node.primitive->name);
      if (node.primitive->decompose) continue;
      EXPECT_NE(node.primitive->gradient != nullptr, node.primitive->traits.no_gradient)
          << node.primitive->name;
#ifdef FRESHET_WITH_CUDA
      const auto is_shape = [](const fr::Type& type) { return type.dtype == fr::DType::none; };
      EXPECT_TRUE(node.primitive->cuda || is_shape(node.types[0]) ||
                  node.primitive->name == "count")
          << node.primitive->name << " has no CUDA kernel";
#endif
    }
  });
  std::set<std::string> all{"custom_gradient"};
  for (const auto& [name, record] : fr::internal::library_ops().by_name()) all.insert(name);
  EXPECT_EQ(tested, all);
  EXPECT_LT(all.size(), 100);
}

}  // namespace
}  // namespace op_table
