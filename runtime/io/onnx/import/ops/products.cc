// Matrix products and convolutions.
#include <algorithm>

#include "runtime/io/onnx/import/ops/windows.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

/// A matrix, or a batch of them, and whether it is stored transposed.
std::pair<Value, bool> matrices(const Term& x, bool transposes = false) {
  if (x.rank() < 2) return {x.stored, false};
  const Layout flipped = with_last(plain_layout(x.rank()), x.rank() - 2);
  const bool is_flipped = x.rank() == 2 ? x.layout == flipped : x.layout.back() == x.rank() - 2;
  return {is_flipped ? x.in(flipped) : x.plain(), is_flipped != transposes};
}

Term product(const Term& a, const Term& b, bool transposes_a, bool transposes_b) {
  const auto [second, flips_second] = matrices(b, transposes_b);
  // Rows times one matrix: the rows may lie in any order.
  if (a.rank() > 2 && b.rank() == 2 && !transposes_a) {
    const Layout layout = with_last(a.layout, a.rank() - 1);
    return {matmul(a.in(layout), second, {false, flips_second}), layout};
  }
  const auto [first, flips_first] = matrices(a, transposes_a);
  return matmul(first, second, {flips_first, flips_second});
}

Terms general_product(C c) {
  const auto scaled = [](const Value& x, double factor) {
    if (factor == 1) return x;
    return is_float(x.dtype()) ? x * factor : cast(cast(x, f64) * factor, x.dtype());
  };
  Term y = product(c[0], c[1], c.flag("transA"), c.flag("transB"));
  y.stored = scaled(y.stored, c.real("alpha", 1));
  if (!c.has(2) || c.real("beta", 1) == 0) return y;
  return y.with(y.stored + scaled(narrowed(c[2].in(y.layout)), c.real("beta", 1)));
}

Terms einsum_of(C c) {
  Values operands;
  for (const Term& term : c.all()) operands.push_back(term.plain());
  return einsum(c.get<std::string>("equation"), operands);
}

/// ONNX's filters are [outputs, inputs, window...], and the other way round if transposed.
Value filter_of(C c, std::size_t input) {
  const int rank = c[0].rank();
  require(rank >= 3 && rank <= 5, "it takes one to three spatial axes, not the shape {}",
          c[0].shape());
  const Layout layout = with_last(channels_last(rank), 0);
  const Term& filter = c.at(input, layout);
  require(filter.rank() == rank, "the filter {} does not fit {}", filter.shape(), c[0].shape());
  return filter.in(layout);
}

Windows windows_of(C c, const Value& filter) {
  Ints sizes(filter.shape().begin(), filter.shape().end() - 2);
  if (std::ranges::min(sizes) < 0) sizes = c.get<Ints>("kernel_shape");
  return {c, sizes};
}

Value convolved(const Value& x, const Value& filter, const ConvNdOptions& how) {
  if (x.rank() != 4) return (x.rank() == 3 ? conv1d : conv3d)(x, filter, how);
  const auto plane = [](const Extents& each) { return Size2(each.front(), each.back()); };
  Padding padding = how.padding.automatic ? Padding::same : Padding::valid;
  std::tie(padding.before, padding.after) =
      std::pair(plane(how.padding.before), plane(how.padding.after));
  return conv2d(x, filter, {plane(how.strides), padding, plane(how.dilations), how.groups});
}

Term with_bias(C c, const Value& y, const Layout& layout) {
  return {c.has(2) ? y + narrowed(c.plain(2)) : y, layout};
}

Terms convolution(C c) {
  const Value filter = filter_of(c, 1);
  const Windows w = windows_of(c, filter);
  return with_bias(
      c, convolved(w.x, filter, {w.strides, w.margins(), w.dilations, c.integer("group", 1)}),
      w.layout);
}

/// In f64, which holds the sums exactly.
Terms integer_convolution(C c) {
  const auto centered = [&](const Value& x, std::size_t zero) {
    return c.has(zero) ? cast(x, f64) - cast(c.plain(zero), f64) : cast(x, f64);
  };
  const Value filter = centered(filter_of(c, 1), 3);
  const Windows w = windows_of(c, filter);
  const ConvNdOptions how{w.strides, w.margins(), w.dilations, c.integer("group", 1)};
  return Term(cast(convolved(centered(w.x, 2), filter, how), i32), w.layout);
}

/// With no padding: the convolution of the input spread out by the strides.
Value transposed_volumes(const Windows& w, const Value& filter, std::int64_t groups) {
  require(groups == 1, "groups are not supported in three dimensions");
  Value x = w.x;
  Value flipped = swap_axes(filter, 3, 4);
  Margins margins(Ints(3), Ints(3));
  for (int i = 0; i < 3; ++i) {
    Widths widths(6, {0, 0});
    widths[i + 2].second = w.strides[i] - 1;
    const Value spread = pad(expand_dims(x, i + 2), widths);
    Sizes sizes = dims(x);
    sizes[i + 1] = count_along(spread, {i + 1, i + 2}, i64);
    x = reshape(spread, sizes);
    if (w.strides[i] > 1) x = slice(x, i + 1, {0, 1 - w.strides[i]});
    flipped = reverse(flipped, i);
    margins.before[i] = margins.after[i] = w.reach(i) - 1;
  }
  return conv3d(x, flipped, {1, margins, w.dilations});
}

Terms transposed_convolution(C c) {
  const Value filter = filter_of(c, 1);
  Windows w = windows_of(c, filter);
  const std::size_t count = w.sizes.size();
  const Ints extra = c.each("output_padding", count, 0);
  const auto* shape = c.find<Ints>("output_shape");
  require(shape == nullptr || shape->size() >= count, "its output_shape has too few sizes");
  std::vector<Range> ranges(count + 1);
  Widths widths(count + 2, {0, 0});
  for (std::size_t i = 0; i < count; ++i) {
    std::int64_t total = extra[i] + w.reach(i) - w.strides[i];
    if (shape != nullptr) {
      const std::int64_t size = w.x.shape()[static_cast<int>(i) + 1];
      const std::int64_t wanted = (*shape)[shape->size() - count + i];
      require(size >= 0 && size < INT32_MAX && wanted >= 0 && wanted < INT32_MAX,
              "its output_shape needs an input of known size");
      total += (w.strides[i] * size) - wanted;
    }
    if (shape != nullptr || w.automatic.starts_with("SAME")) {
      w.before[i] = total < 0 ? 0 : w.automatic == "SAME_UPPER" ? total / 2 : total - (total / 2);
      w.after[i] = total - w.before[i];
    }
    w.after[i] -= extra[i];
    widths[i + 1].second = std::max<std::int64_t>(-w.after[i], 0);
    w.after[i] = std::max<std::int64_t>(w.after[i], 0);
    ranges[i + 1] = {w.before[i], w.after[i] > 0 ? RangeBound(-w.after[i]) : RangeBound()};
  }
  const std::int64_t groups = c.integer("group", 1);
  const auto plane = [&](const Ints& each, std::int64_t otherwise) {
    return Size2(count == 1 ? otherwise : each[0], each.back());
  };
  Padding padding = 0;
  std::tie(padding.before, padding.after) = std::pair(plane(w.before, 0), plane(w.after, 0));
  const ConvOptions how{plane(w.strides, 1), padding, plane(w.dilations, 1), groups};
  Value y = count == 3 ? slice(transposed_volumes(w, filter, groups), ranges)
            : count == 2
                ? conv2d_transpose(w.x, filter, how)
                : squeeze(conv2d_transpose(expand_dims(w.x, 1), expand_dims(filter, 0), how), 1);
  if (std::ranges::any_of(widths, [](const auto& width) { return width.second.number > 0; }))
    y = pad(y, widths);
  return with_bias(c, y, w.layout);
}

/// A depthwise convolution that goes on from the last positions of an earlier call.
Terms causal_convolution(C c) {
  const Value filter = filter_of(c, 1);
  const Layout layout = channels_last(3);
  const std::int64_t dilation = c.integer("dilation", 1);
  require(filter.shape().known() && dilation > 0 && dilation < INT16_MAX,
          "its filter {} or dilation is not supported", filter.shape());
  const std::int64_t history = (filter.shape()[0] - 1) * dilation;
  const Value x = c[0].in(layout);
  const Value all =
      c.has(3) ? concat({c[3].in(layout), x}, 1) : pad(x, {{0, 0}, {history, 0}, {0, 0}});
  // One more position, which is dropped, lets the window fit an empty input.
  const Value sums = conv1d(all, filter, {1, {0, 1}, dilation, filter.shape()[2]});
  Term y = with_bias(c, slice(sums, 1, {0, -1}), layout);
  if (c.choice("activation", {"none", "silu", "swish"}) != "none") y.stored = silu(y.stored);
  return {y, Term(slice_at(all, 1, dim(x, 1, i64), history), layout)};
}

constexpr std::string_view kConvolving = "auto_pad dilations group kernel_shape pads strides";

// clang-format off
constexpr std::array kOps = std::to_array<Translator>({
    {"CausalConvWithState", "activation dilation", causal_convolution},
    {"Conv", kConvolving, convolution},
    {"ConvInteger", kConvolving, integer_convolution},
    {"ConvTranspose", "auto_pad dilations group kernel_shape output_padding output_shape pads strides", transposed_convolution},
    {"Einsum", "equation", einsum_of},
    {"Gemm", "alpha beta transA transB", general_product},
    {"MatMul", "", [](C c) -> Terms { return product(c[0], c[1], false, false); }},
});
// clang-format on

}  // namespace

Translators product_ops() { return kOps; }

}  // namespace freshet::internal::onnx
