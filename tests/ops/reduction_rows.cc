// The op table: reductions, softmax, losses and batch norm.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/tensor/storage.h"
#include "ops/defs/internal.h"
#include "tests/ops/op_table.h"

namespace op_table {
namespace {

using Numbers = std::vector<double>;
using V = const double*;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

double largest(const Numbers& v) { return v.empty() ? -kInf : std::ranges::max(v); }
double least(const Numbers& v) { return v.empty() ? kInf : std::ranges::min(v); }
double position_of_largest(const Numbers& v) {
  return static_cast<double>(std::ranges::max_element(v) - v.begin());
}

double squares_about_mean(const Numbers& v) {
  const double mean = ref::average(v);
  double total = 0;
  for (const double x : v) total += (x - mean) * (x - mean);
  return total;
}

ref::Function is(const ref::Array& array) {
  return [array](Ref) { return array; };
}

void add_fold_rows(Table& t) {
  struct Variant {
    std::string name;
    ref::Index shape;
    std::vector<int> axes;
    bool keep;
  };
  const std::vector<Variant> variants{
      {"all", {2, 3, 4}, {0, 1, 2}, false},   {"first", {3, 19}, {0}, false},
      {"last", {3, 19}, {1}, true},           {"apart", {2, 3, 4, 2}, {0, 2}, false},
      {"no_axes", {2, 3}, {}, false},         {"scalar", {}, {}, false},
      {"of_nothing", {0, 3}, {0}, false},     {"to_nothing", {0, 3}, {1}, false},
      {"long_rows", {3, 40'001}, {1}, false}, {"long_columns", {2, 4201, 21}, {1}, true}};
  for (const Variant& v : variants) {
    const auto add = [&](const std::string& name, const Input& input, auto op,
                         double (*function)(const Numbers&)) {
      t.add(
          name + v.name, {input}, [v, op](In x) { return op(x[0], v.axes, v.keep); },
          [v, function](Ref x) {
            return ref::reduce(x[0], {v.axes.begin(), v.axes.end()}, v.keep, function);
          });
    };
    add("sum_", {v.shape, -1, 2}, fr::sum, ref::total);
    add("sum_i64_", integer(v.shape, -9, 9, fr::i64), fr::sum, ref::total);
    add("sum_u8_", integer(v.shape, 0, 256, fr::u8), fr::sum, ref::total);
    add("sum_i8_", integer(v.shape, -128, 128, fr::i8), fr::sum, ref::total);
    add("logsumexp_", real(v.shape), fr::logsumexp, [](const Numbers& x) {
      double total = 0;
      for (const double term : x) total += std::exp(term);
      return std::log(total);
    });
    add(
        "variance_", real(v.shape),
        [](const fr::Value& x, const fr::Axes& axes, bool keep) {
          return fr::variance(x, axes, keep);
        },
        [](const Numbers& x) { return squares_about_mean(x) / static_cast<double>(x.size()); });
    if (fr::Shape(v.shape).elements() < 100) {
      add("prod_", {v.shape, 0.5, 1.5}, fr::prod,
          [](const Numbers& x) { return std::reduce(x.begin(), x.end(), 1.0, std::multiplies()); });
    }
    add("mean_", real(v.shape), fr::mean, ref::average);
    add("max_", real(v.shape), fr::max, largest);
    add("min_", real(v.shape), fr::min, least);
    add("any_", flags(v.shape), fr::any,
        [](const Numbers& x) { return std::ranges::count(x, 1) > 0 ? 1.0 : 0.0; });
    add("all_", flags(v.shape), fr::all,
        [](const Numbers& x) { return std::ranges::count(x, 0) > 0 ? 0.0 : 1.0; });
    if (v.axes.size() == 1 && v.shape[v.axes[0]] > 0) {
      t.add(
          "argmax_" + v.name, {real(v.shape)}, [v](In x) { return fr::argmax(x[0], v.axes[0]); },
          [v](Ref x) { return ref::reduce(x[0], {v.axes[0]}, false, position_of_largest); });
    }
  }
  t.add(
      "unbiased_variance", {real({3, 5})}, [](In x) { return fr::variance(x[0], 1, false, 1); },
      [](Ref x) {
        return ref::reduce(x[0], {1}, false,
                           [](const Numbers& v) { return squares_about_mean(v) / 4; });
      });
  t.add(
      "logsumexp_extremes", {exactly({1000, -kInf, 1000})},
      [](In x) { return fr::logsumexp(x[0]); }, is({{}, {1000 + std::log(2)}}));
  for (const Input& input : {real({3, 19}), integer({3, 19}, -128, -120, fr::i8)}) {
    t.add(
        "argmin", {input}, [](In x) { return fr::argmin(x[0]); },
        [](Ref x) {
          return ref::reduce(x[0], {1}, false, [](const Numbers& v) {
            return static_cast<double>(std::ranges::min_element(v) - v.begin());
          });
        });
  }
  t.add(
      "max_of_nan", {exactly({1, kNan, 3})}, [](In x) { return fr::max(x[0]); }, is({{}, {kNan}}));
  t.add(
      "argmax_of_nan", {exactly({1, kNan, 3})}, [](In x) { return fr::argmax(x[0]); },
      is({{}, {1}}));
  t.add(
      "sum_to", {real({2, 3, 4}), real({3, 1})},
      [](In x) { return fr::internal::sum_to_shape(x[0], fr::internal::shape_of(x[1])); },
      [](Ref x) { return ref::Array{{3, 1}, ref::reduce(x[0], {0, 2}, false, ref::total).data}; });
  t.reject(
      "sum_axis", {real({2, 3})}, [](In x) { return fr::sum(x[0], -3); },
      "there is no axis -3 in the shape [2, 3]");
  t.reject(
      "sum_axis_twice", {real({2, 3})}, [](In x) { return fr::sum(x[0], {1, -1}); }, "named twice");
  t.reject(
      "mean_of_integers", {integer({2}, 0, 3)}, [](In x) { return fr::mean(x[0]); },
      "it takes floats");
  t.reject("argmax_of_nothing", {real({2, 0})}, [](In x) { return fr::argmax(x[0]); }, "is empty");
}

void add_softmax_rows(Table& t) {
  for (const ref::Index& shape : {ref::Index{3, 19}, {0, 4}, {37, 5}, {700, 33}}) {
    const std::string size = std::to_string(shape[0]);
    for (const int axis : {0, 1}) {
      const std::string suffix = size + (axis == 0 ? "_first" : "_last");
      t.add(
          "log_softmax_" + suffix, {real(shape)},
          [axis](In x) { return fr::log_softmax(x[0], axis); },
          [axis](Ref x) { return ref::log_softmax(x[0], axis); });
      t.add(
          "softmax_" + suffix, {real(shape)}, [axis](In x) { return fr::softmax(x[0], axis); },
          [axis](Ref x) {
            return ref::map({ref::log_softmax(x[0], axis)}, [](V v) { return std::exp(v[0]); });
          });
    }
    const Build entropy = [](In x) { return fr::nn::softmax_cross_entropy(x[0], x[1]); };
    t.add("cross_entropy_" + size,
          {real(shape), integer({shape[0]}, 0, static_cast<double>(shape[1]))}, entropy, [](Ref x) {
            const ref::Array logs = ref::log_softmax(x[0], 1);
            return ref::tabulate(x[1].shape,
                                 [&](At at) { return -logs({at[0], std::llround(x[1](at))}); });
          });
    t.add("soft_cross_entropy_" + size, {real(shape), {shape, 0, 1}}, entropy, [](Ref x) {
      return ref::reduce(
          ref::map({ref::log_softmax(x[0], 1), x[1]}, [](V v) { return -v[0] * v[1]; }), {1}, false,
          ref::total);
    });
    t.add(
        "sigmoid_cross_entropy_" + size, {real(shape), {shape, 0, 1}},
        [](In x) { return fr::nn::sigmoid_cross_entropy(x[0], x[1]); },
        [](Ref x) {
          return ref::map(x, [](V v) {
            const double p = 1 / (1 + std::exp(-v[0]));
            return -(v[1] * std::log(p)) - ((1 - v[1]) * std::log(1 - p));
          });
        });
  }
  t.add(
      "sigmoid_cross_entropy_of_a_number", {real({2, 3})},
      [](In x) { return fr::nn::sigmoid_cross_entropy(x[0], 0.75); },
      [](Ref x) {
        return ref::map(x, [](V v) {
          return (0.75 * std::log(1 + std::exp(-v[0]))) + (0.25 * std::log(1 + std::exp(v[0])));
        });
      });
  t.add(
      "softmax_extremes", {exactly({1000, -kInf, 1000, -1000})},
      [](In x) { return fr::softmax(x[0]); }, is({{4}, {0.5, 0, 0.5, 0}}));
  t.add(
      "cross_entropy_masked", {exactly({0, -kInf, 0}), exactly({1, 0, 0})},
      [](In x) { return fr::nn::softmax_cross_entropy(x[0], x[1]); }, is({{}, {std::log(2)}}));
  t.reject(
      "softmax_of_scalar", {real({})}, [](In x) { return fr::softmax(x[0]); },
      "there is no axis -1");
  t.reject(
      "label_too_large", {real({1, 3}), integer({1}, 3, 4)},
      [](In x) { return fr::nn::softmax_cross_entropy(x[0], x[1]); },
      "label 3, at position 0, is outside [0, 3)");
  t.reject(
      "labels_broadcast", {real({3}), real({1})},
      [](In x) { return fr::nn::sigmoid_cross_entropy(x[0], x[1]); }, "must have one shape");
  t.reject(
      "labels_shape", {real({2, 3}), integer({3}, 0, 2)},
      [](In x) { return fr::nn::softmax_cross_entropy(x[0], x[1]); },
      "need integer labels of shape [2], not [3]");
}

ref::Array normalized(const ref::Array& x, const ref::Index& axes, bool centers) {
  const ref::Array mean = centers ? ref::reduce(x, axes, true, ref::average) : ref::Array{{}, {0}};
  const ref::Array centered = ref::map({x, mean}, [](V v) { return v[0] - v[1]; });
  const ref::Array squares =
      ref::reduce(ref::map({centered}, [](V v) { return v[0] * v[0]; }), axes, true, ref::average);
  return ref::map({centered, squares}, [](V v) { return v[0] / std::sqrt(v[1] + 0.01); });
}

void add_example_norm_rows(Table& t) {
  for (const bool centers : {false, true}) {
    const Build norm = [centers](In x) {
      using fr::internal::in_f32_if_half;
      return fr::cast(fr::internal::row_norm(in_f32_if_half(x[0]), in_f32_if_half(x[1]),
                                             in_f32_if_half(x[2]), 0.01, centers),
                      x[0].dtype());
    };
    const ref::Function expected = [centers](Ref x) {
      return ref::map({normalized(x[0], {1}, centers), x[1], x[2]},
                      [](V v) { return (v[0] * v[1]) + v[2]; });
    };
    t.add("row_norm", {real({5, 11}), real({11}), real({11})}, norm, expected);
    t.add("row_norm_of_many", {real({700, 67}), real({67}), real({67})}, norm, expected);
  }
  t.add(
      "row_norm_gradient", {real({4, 3})},
      [](In x) {
        const fr::Value y =
            fr::nn::layer_norm(fr::reshape(x[0], {fr::dim(x[0], 0), 3}), {.epsilon = 0.01});
        return fr::gradients(fr::sum(fr::slice(y, 1, {0, 1})), {x[0]})[0];
      },
      [](Ref x) {
        const ref::Array unit = normalized(x[0], {1}, true);
        const ref::Array squares = ref::reduce(x[0], {1}, true, squares_about_mean);
        return ref::tabulate({4, 3}, [&](At at) {
          return ((at[1] == 0 ? 1 : 0) - ((1 + (unit({at[0], 0}) * unit(at))) / 3)) /
                 std::sqrt((squares(at) / 3) + 0.01);
        });
      });
  t.add(
      "rms_norm", {real({2, 3, 5})},
      [](In x) {
        return fr::nn::rms_norm(fr::reshape(x[0], {fr::dim(x[0], 0), fr::dim(x[0], 1), 5}),
                                {.epsilon = 0.01});
      },
      [](Ref x) { return normalized(x[0], {2}, false); });
  const auto grouped = [](std::int64_t groups) {
    return [groups](In x) {
      return fr::nn::group_norm(fr::reshape(x[0], {fr::dim(x[0], 0), fr::dim(x[0], 1), 6}), groups,
                                {.epsilon = 0.01});
    };
  };
  t.add("group_norm", {real({3, 4, 6})}, grouped(2), [](Ref x) {
    return ref::Array{x[0].shape, normalized({{3, 4, 2, 3}, x[0].data}, {1, 3}, true).data};
  });
  t.reject("group_norm_groups", {real({3, 4, 6})}, grouped(4), "do not divide into 4 groups");
  t.add(
      "label_smoothing", {real({4, 3}), integer({4}, 0, 3)},
      [](In x) { return fr::nn::mean_softmax_cross_entropy(x[0], x[1], {.label_smoothing = 0.3}); },
      [](Ref x) {
        const ref::Array labels = ref::tabulate(
            {4, 3}, [&](At at) { return std::llround(x[1]({at[0]})) == at[1] ? 0.8 : 0.1; });
        return ref::Array{{}, {-ref::dot(labels, ref::log_softmax(x[0], 1)) / 4}};
      });
}

void add_norm_rows(Table& t) {
  for (const ref::Index& shape : {ref::Index{5, 3}, {2, 3, 2, 18}, {4}, {0, 3}, {9, 21, 20, 19}}) {
    const ref::Index channels{shape.back()};
    const std::string suffix = std::to_string(shape[0]);
    const auto norm = [channels](const fr::Value& x, bool training) {
      fr::Sizes sizes = fr::dims(x);
      sizes.back() = channels[0];
      return fr::nn::batch_norm(fr::reshape(x, sizes), training,
                                {.gamma_initializer = fr::init::constant(1.5),
                                 .beta_initializer = fr::init::constant(0.5)});
    };
    t.add(
        "batch_norm_" + suffix, {real(shape)}, [norm](In x) { return norm(x[0], true); },
        [](Ref x) { return ref::batch_norm(x[0], {{}, {1.5}}, {{}, {0.5}}, 0.001); });
    t.add(
        "layer_norm_" + suffix, {real(shape)},
        [channels](In x) {
          fr::Sizes sizes = fr::dims(x[0]);
          sizes.back() = channels[0];
          return fr::nn::layer_norm(fr::reshape(x[0], sizes),
                                    {.gamma_initializer = 1.5, .beta_initializer = 0.5});
        },
        [](Ref x) {
          const ref::Index last{std::ssize(x[0].shape) - 1};
          const ref::Array mean = ref::reduce(x[0], last, true, ref::average);
          const ref::Array squares =
              ref::reduce(ref::map(x, [](V v) { return v[0] * v[0]; }), last, true, ref::average);
          return ref::map({x[0], mean, squares}, [](V v) {
            return (1.5 * (v[0] - v[1]) / std::sqrt(v[2] - (v[1] * v[1]) + 1e-5)) + 0.5;
          });
        });
    t.add(
        "batch_norm_inference_" + suffix, {real(shape)}, [norm](In x) { return norm(x[0], false); },
        [](Ref x) {
          return ref::map(x, [](V v) { return (1.5 * v[0] / std::sqrt(1.001)) + 0.5; });
        });
  }
  add_example_norm_rows(t);
  t.add(
      "centered_sums", {real({5, 18}), real({18}), real({5, 18}), real({18})},
      [](In x) { return fr::concat(fr::internal::centered_sums(x[0], x[1], x[2], x[3]), 0); },
      [](Ref x) {
        return ref::concat(
            {ref::reduce(ref::map(x, [](V v) { return v[0] - v[1]; }), {0}, false, ref::total),
             ref::reduce(ref::map(x, [](V v) { return (v[0] - v[1]) * (v[2] - v[3]); }), {0}, false,
                         ref::total)},
            0);
      });
  t.add(
      "shard_sums", {real({5, 3})},
      [](In x) {
        return fr::internal::shard_sums(x[0],
                                        x[0].graph().constant(fr::internal::bare_shape({5, 3})));
      },
      [](Ref x) {
        return ref::map({ref::reduce(x[0], {0}, true, ref::total), x[0]}, [](V v) { return v[0]; });
      });
  t.add(
      "assert_that", {positive({4})}, [](In x) { return fr::assert_that(x[0] > 0, "unseen"); },
      [](Ref x) { return ref::map(x, [](V) { return 1; }); });
  t.reject(
      "false_assertion", {real({4})},
      [](In x) { return fr::assert_that(x[0] > 0, "it is not {positive}"); },
      "it is not {positive}");
  t.reject(
      "batch_norm_of_scalar", {real({})}, [](In x) { return fr::nn::batch_norm(x[0], true); },
      "the last size of its input");
}

}  // namespace

void add_reduction_rows(Table& t) {
  for (const std::vector<Input>& inputs : {std::vector{real({5, 3}), real({5}), real({5, 0})},
                                           {real({9000}), real({})},
                                           std::vector(140, real({2}))}) {
    t.add(
        "global_norm_of_" + std::to_string(inputs.size()), inputs,
        [](In v) { return fr::cast(fr::global_norm(v), v[0].dtype()); },
        [](Ref x) {
          double total = 0;
          for (const ref::Array& each : x) {
            for (const double element : each.data) total += element * element;
          }
          return ref::tabulate({}, [&](At) { return std::sqrt(total); });
        });
  }
  add_fold_rows(t);
  add_softmax_rows(t);
  add_norm_rows(t);
}

}  // namespace op_table
