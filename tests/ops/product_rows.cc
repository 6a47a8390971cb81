// The op table: matrix products, convolution and pooling.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/ops/op_table.h"

namespace op_table {
namespace {

using fr::Padding;
using Numbers = std::vector<double>;

ref::Index flipped(ref::Index shape, bool flip) {
  if (flip) std::swap(shape[shape.size() - 2], shape.back());
  return shape;
}

ref::Array flipped(const ref::Array& x, bool flip) {
  ref::Index order(x.shape.size());
  std::iota(order.begin(), order.end(), 0);
  return ref::permute(x, flipped(order, flip));
}

void add_matmul_rows(Table& t) {
  const std::vector<std::tuple<std::string, ref::Index, ref::Index>> variants{
      {"", {3, 4}, {4, 5}},
      {"_batched", {2, 3, 4}, {2, 4, 2}},
      {"_broadcast", {2, 1, 3, 2}, {3, 2, 4}},
      {"_batch_by_matrix", {2, 3, 4}, {4, 2}},
      {"_matrix_by_batch", {3, 4}, {2, 4, 1}},
      {"_no_inner", {3, 0}, {0, 2}},
      {"_no_rows", {0, 3}, {3, 2}},
      {"_tall", {301, 130}, {130, 70}},
      {"_wide", {37, 200}, {200, 333}}};
  for (const auto& [name, a, b] : variants) {
    for (const fr::MatmulOptions flips :
         {fr::MatmulOptions{}, {true, false}, {false, true}, {true, true}}) {
      std::string full = "matmul";
      full.append(name)
          .append(flips.transpose_a ? "_ta" : "")
          .append(flips.transpose_b ? "_tb" : "");
      t.add(
          full, {real(flipped(a, flips.transpose_a)), real(flipped(b, flips.transpose_b))},
          [flips](In x) { return fr::matmul(x[0], x[1], flips); },
          [flips](Ref x) {
            return ref::matmul(flipped(x[0], flips.transpose_a), flipped(x[1], flips.transpose_b));
          });
    }
  }
  const Build product = [](In x) { return fr::matmul(x[0], x[1]); };
  t.add("matmul_integers", {integer({3, 4}, -9, 9), integer({4, 2}, -9, 9)}, product,
        [](Ref x) { return ref::matmul(x[0], x[1]); });
  t.add("matmul_vectors", {real({4}), real({4})}, product,
        [](Ref x) { return ref::Array{{}, {ref::dot(x[0], x[1])}}; });
  t.add("matmul_by_vector", {real({3, 4}), real({4})}, product,
        [](Ref x) { return ref::Array{{3}, ref::matmul(x[0], {{4, 1}, x[1].data}).data}; });
  for (const std::int64_t rows : {1, 6}) {
    t.add(
        "matmul_thin", {real({rows, 259}), real({263, 259})},
        [](In x) { return fr::matmul(x[0], x[1], {.transpose_b = true}); },
        [](Ref x) { return ref::matmul(x[0], flipped(x[1], true)); });
  }
  for (const ref::Index& shape : {ref::Index{2, 3, 2, 4}, {1, 1, 3, 2}}) {
    t.add(
        "matmul_of_heads", {real(shape), real({1, 5, shape[2], shape[3]})},
        [](In x) {
          return fr::transpose(
              fr::matmul(fr::transpose(x[0], {0, 2, 1, 3}), fr::transpose(x[1], {0, 2, 3, 1})),
              {2, 0, 1, 3});
        },
        [](Ref x) {
          return ref::permute(
              ref::matmul(ref::permute(x[0], {0, 2, 1, 3}), ref::permute(x[1], {0, 2, 3, 1})),
              {2, 0, 1, 3});
        });
  }
  t.reject("matmul_inner", {real({32, 128}), real({256, 10})}, product,
           "cannot multiply [32, 128] by [256, 10]: the inner sizes 128 and 256 differ");
  t.reject("matmul_batches", {real({2, 1, 1}), real({3, 1, 1})}, product,
           "cannot broadcast [2] with [3]");
  t.reject("matmul_scalar", {real({}), real({2, 2})}, product, "for a scalar, use *");
}

/// From queries of width 4, keys, values and perhaps a mask.
ref::Array attended(Ref x) {
  const ref::Array seen = x.size() > 3 ? x[3] : ref::Array{{}, {1}};
  const ref::Array shares = ref::map({ref::matmul(x[0], flipped(x[1], true)), seen},
                                     [](const double* v) { return std::exp(v[0] / 2) * v[1]; });
  const ref::Array totals = ref::reduce(shares, {std::ssize(shares.shape) - 1}, true, ref::total);
  return ref::map({ref::matmul(shares, x[2]), totals},
                  [](const double* v) { return v[1] == 0 ? 0 : v[0] / v[1]; });
}

void add_attention_rows(Table& t) {
  const Build attend = [](In x) {
    return fr::nn::attention(x[0], x[1], x[2], {.mask = x.size() > 3 ? x[3] : fr::Value()});
  };
  const Input queries = real({3, 2, 4});
  const Input keys = real({3, 5, 4});
  const Input values = real({3, 5, 3});
  t.add("attention", {queries, keys, values}, attend, attended);
  t.add("attention_padded", {queries, keys, values, flags({3, 1, 5})}, attend, attended);
  t.add("attention_to_nothing", {queries, keys, values, integer({3, 2, 5}, 0, 1, fr::boolean)},
        attend, attended);
  t.add("attention_heads",
        {real({2, 3, 2, 4}), real({2, 1, 5, 4}), real({2, 1, 5, 3}), flags({1, 1, 2, 5})}, attend,
        attended);
  t.add("attention_to_several_values", {real({2, 4}), real({5, 4}), values}, attend, attended);
  t.reject("attention_of_one_query", {real({3, 4}), keys, values}, attend,
           "not [3, 4], [3, 5, 4] and [3, 5, 3]");
  t.reject("attention_mask_axes", {queries, keys, values, flags({2, 5})}, attend,
           "all the axes of the scores [3, 2, 5], not bool[2, 5]");
}

struct Conv {
  std::string name;
  ref::Index image;
  ref::Index filter;
  fr::ConvOptions options;
  ref::Geometry geometry;  // worked out by hand
};

void add_convolution_rows(Table& t) {
  const std::vector<Conv> convolutions{
      {"same", {2, 4, 5, 3}, {3, 3, 3, 4}, {}, {{4, 5}, {1, 1}, {1, 1}}},
      {"valid", {2, 5, 5, 2}, {3, 2, 2, 3}, {.padding = Padding::valid}, {{3, 4}}},
      {"1x1", {3, 3, 3, 17}, {1, 1, 17, 18}, {}, {{3, 3}}},
      {"1x1_strided", {2, 4, 5, 3}, {1, 1, 3, 2}, {.strides = 2}, {{2, 3}, {2, 2}}},
      {"1x1_strided_large", {2, 112, 112, 3}, {1, 1, 3, 16}, {.strides = 2}, {{56, 56}, {2, 2}}},
      {"1x7", {1, 3, 8, 2}, {1, 7, 2, 3}, {}, {{3, 8}, {1, 1}, {0, 3}}},
      {"7x1", {1, 5, 2, 2}, {7, 1, 2, 3}, {}, {{5, 2}, {1, 1}, {3, 0}}},
      {"strided_same", {2, 6, 7, 2}, {3, 3, 2, 2}, {.strides = 2}, {{3, 4}, {2, 2}, {0, 1}}},
      {"strided_valid",
       {1, 8, 6, 2},
       {3, 2, 2, 2},
       {.strides = {2, 3}, .padding = Padding::valid},
       {{3, 2}, {2, 3}}},
      {"explicit", {1, 4, 4, 2}, {2, 3, 2, 2}, {.padding = {3, 0, 1, 2}}, {{6, 5}, {1, 1}, {3, 1}}},
      {"dilated",
       {2, 6, 7, 2},
       {3, 2, 2, 3},
       {.dilations = {2, 3}},
       {{6, 7}, {1, 1}, {2, 1}, {2, 3}}},
      {"dilated_strided",
       {1, 9, 9, 2},
       {3, 3, 2, 2},
       {.strides = 2, .padding = 1, .dilations = 2},
       {{4, 4}, {2, 2}, {1, 1}, {2, 2}}},
      {"grouped", {2, 4, 4, 6}, {3, 3, 2, 9}, {.groups = 3}, {{4, 4}, {1, 1}, {1, 1}, {1, 1}, 3}},
      {"depthwise",
       {2, 4, 4, 16},
       {3, 3, 1, 16},
       {.groups = 16},
       {{4, 4}, {1, 1}, {1, 1}, {1, 1}, 16}},
      {"no_images", {0, 4, 4, 2}, {3, 3, 2, 2}, {}, {{4, 4}, {1, 1}, {1, 1}}},
      {"no_channels", {1, 4, 4, 0}, {3, 3, 0, 2}, {}, {{4, 4}, {1, 1}, {1, 1}}},
      {"large", {5, 13, 12, 20}, {3, 3, 20, 24}, {}, {{13, 12}, {1, 1}, {1, 1}}}};
  for (const Conv& c : convolutions) {
    t.add(
        "conv2d_" + c.name, {real(c.image), real(c.filter)},
        [c](In x) { return fr::conv2d(x[0], x[1], c.options); },
        [c](Ref x) { return ref::conv2d(x[0], x[1], c.geometry); });
  }
  const std::vector<Conv> transposed{
      {"same", {2, 3, 2, 3}, {3, 3, 2, 3}, {.strides = 2}, {{6, 4}, {2, 2}}},
      {"valid",
       {1, 3, 3, 2},
       {3, 2, 4, 2},
       {.strides = {2, 3}, .padding = Padding::valid},
       {{7, 8}, {2, 3}}},
      {"explicit",
       {1, 3, 3, 4},
       {4, 4, 1, 4},
       {.strides = 2, .padding = 1, .groups = 2},
       {{6, 6}, {2, 2}, {1, 1}, {1, 1}, 2}},
      {"no_images", {0, 3, 2, 3}, {3, 3, 2, 3}, {.strides = 2}, {{6, 4}, {2, 2}}}};
  for (const Conv& c : transposed) {
    t.add(
        "conv2d_transpose_" + c.name, {real(c.image), real(c.filter)},
        [c](In x) { return fr::conv2d_transpose(x[0], x[1], c.options); },
        [c](Ref x) { return ref::conv2d_transpose(x[0], x[1], c.geometry); });
  }
  const Build convolve = [](In x) { return fr::conv2d(x[0], x[1], {.padding = Padding::valid}); };
  t.add(
      "conv2d_filter_gradient", {real({2, 4, 4, 2}), real({2, 2, 2, 3}), real({2, 3, 3, 3})},
      [convolve](In x) { return fr::gradients({convolve(x)}, {x[1]}, {x[2]})[0]; },
      [](Ref x) {
        return ref::gradient([](Ref in) { return ref::conv2d(in[0], in[1], {{3, 3}}); }, x, 1,
                             x[2]);
      });
  t.reject("conv2d_channels", {real({1, 4, 4, 3}), real({3, 3, 2, 4})}, convolve,
           "has 3 channels, but the filter [3, 3, 2, 4] takes 2");
  t.reject("conv2d_too_small", {real({1, 2, 4, 1}), real({3, 3, 1, 1})}, convolve,
           "does not fit in a size of 2");
  t.reject("conv2d_rank", {real({4, 4, 1}), real({3, 3, 1, 1})}, convolve,
           "[batch, height, width, channels]");
  t.reject(
      "conv2d_stride", {real({1, 4, 4, 1}), real({3, 3, 1, 1})},
      [](In x) { return fr::conv2d(x[0], x[1], {.strides = 0}); }, "must be positive");
  t.reject(
      "conv2d_groups", {real({1, 4, 4, 4}), real({1, 1, 2, 3})},
      [](In x) { return fr::conv2d(x[0], x[1], {.groups = 2}); }, "do not divide into 2 groups");
  t.reject(
      "conv2d_transpose_channels", {real({1, 2, 2, 3}), real({3, 3, 3, 4})},
      [](In x) { return fr::conv2d_transpose(x[0], x[1]); },
      "takes images of [1, 2, 2, 4], not [1, 2, 2, 3]");
}

struct Pooling {
  std::string name;
  ref::Index image;
  fr::Size2 window;
  fr::PoolOptions options;
  ref::Geometry geometry;
};

void add_pooling(Table& t, const Pooling& p, bool is_max) {
  const Build build = [=](In x) {
    return (is_max ? fr::max_pool : fr::avg_pool)(x[0], p.window, p.options);
  };
  const ref::Function expected = [=](Ref x) {
    return ref::pool(x[0], {p.window.height, p.window.width}, p.geometry, [&](const Numbers& v) {
      if (is_max) return std::ranges::max(v);
      return p.options.count_padding
                 ? ref::total(v) / static_cast<double>(p.window.height * p.window.width)
                 : ref::average(v);
    });
  };
  const std::string name = is_max ? "max_pool_" : "avg_pool_";
  t.add(name + p.name, {real(p.image)}, build, expected);
  if (p.name != "overlapping") return;
  t.add(
      name + "gradient",
      {real(p.image), real({p.image[0], p.geometry.output[0], p.geometry.output[1], p.image[3]})},
      [build](In x) { return fr::gradients({build(x)}, {x[0]}, {x[1]})[0]; },
      [expected](Ref x) { return ref::gradient(expected, x, 0, x[1], 0x1p-8); });
}

void add_pooling_rows(Table& t) {
  const std::vector<Pooling> poolings{
      {"tiles", {2, 4, 5, 17}, 2, {}, {{2, 2}, {2, 2}}},
      {"overlapping", {1, 5, 4, 3}, 3, {.strides = 2, .padding = 1}, {{3, 2}, {2, 2}, {1, 1}}},
      {"same",
       {1, 4, 3, 2},
       {2, 3},
       {.strides = 1, .padding = Padding::same},
       {{4, 3}, {1, 1}, {0, 1}}},
      {"counting_padding",
       {1, 3, 3, 2},
       3,
       {.strides = 1, .padding = 1, .count_padding = true},
       {{3, 3}, {1, 1}, {1, 1}}},
      {"no_images", {0, 4, 4, 2}, 2, {}, {{2, 2}, {2, 2}}},
      {"large", {4, 17, 15, 70}, 3, {.strides = 2}, {{8, 7}, {2, 2}}}};
  for (const Pooling& p : poolings) {
    add_pooling(t, p, false);
    add_pooling(t, p, true);
  }
  t.reject(
      "pool_window", {real({1, 2, 2, 1})}, [](In x) { return fr::max_pool(x[0], 3); },
      "does not fit");
  t.reject(
      "pool_padding", {real({1, 2, 2, 1})},
      [](In x) { return fr::avg_pool(x[0], 2, {.padding = 2}); }, "nothing but padding");
}

void add_resize_rows(Table& t) {
  const auto weight = [](std::int64_t from, std::int64_t to, std::int64_t source,
                         std::int64_t target) {
    const double centre = ((static_cast<double>(target) + 0.5) * static_cast<double>(from) /
                           static_cast<double>(to)) -
                          0.5;
    return std::max(0.0, 1 - std::abs(std::clamp(centre, 0.0, static_cast<double>(from - 1)) -
                                      static_cast<double>(source)));
  };
  for (const std::int64_t batch : {0, 2}) {
    t.add(
        "resize_" + std::to_string(batch), {real({batch, 3, 5, 2})},
        [=](In x) {
          return batch == 0 ? fr::resize(x[0], {7, 2})
                            : fr::resize(x[0], {fr::dim(x[0], 2) + 2, fr::dim(x[0], 3)});
        },
        [=](Ref x) {
          return ref::tabulate({batch, 7, 2, 2}, [&](At at) {
            return ref::total(ref::tabulate({3, 5}, [&](At from) {
                                return x[0]({at[0], from[0], from[1], at[3]}) *
                                       weight(3, 7, from[0], at[1]) * weight(5, 2, from[1], at[2]);
                              }).data);
          });
        });
  }
  t.reject(
      "resize_rank", {real({3, 3})}, [](In x) { return fr::resize(x[0], 2); },
      "[batch, height, width, channels]");
}

}  // namespace

void add_product_rows(Table& t) {
  add_matmul_rows(t);
  add_attention_rows(t);
  add_convolution_rows(t);
  add_pooling_rows(t);
  add_resize_rows(t);
}

}  // namespace op_table
