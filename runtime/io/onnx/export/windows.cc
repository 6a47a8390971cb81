// Convolution and pooling, which ONNX has with the channels first, and its runtimes in f32.
#include <algorithm>
#include <limits>

#include "ops/defs/products/products.h"
#include "ops/defs/products/window.h"
#include "runtime/io/onnx/export/rules.h"

namespace freshet::internal::onnx::exporting {
namespace {

const Layout kChannelsFirst{0, 3, 1, 2};
const Layout kOutputsFirst{3, 2, 0, 1};

Ints both(Size2 size) { return {size.height, size.width}; }

Name operand(const Use& u, std::size_t i, const Layout& layout) {
  return u.b.cast(u.b.in(u[i], layout), stored(u[i].dtype), f32);
}

Terms result(const Use& u, const Name& y, const Ints& sizes,
             const Layout& layout = kChannelsFirst) {
  return u.result(u.b.cast(y, f32, stored(u[0].dtype)), sizes, layout);
}

/// How a window slides over NHWC images.
struct Sliding {
  Sliding(Builder& b, const Ints& image, const Ints& window, const ConvOptions& options)
      : strides(both(options.strides)),
        pads{options.padding.before.height, options.padding.before.width,
             options.padding.after.height, options.padding.after.width},
        output(image) {
    const Ints dilations = both(options.dilations);
    for (const int i : {0, 1}) {
      reach[i] = b.size("Add", b.size("Mul", b.size("Sub", window[i], 1), dilations[i]), 1);
      if (options.padding.automatic && reach[i] != 1) {
        const std::int64_t total =
            b.size("Sub", reach[i], last_stride(b, image[1 + i], strides[i]));
        pads[i] = b.size("Div", total, 2);
        pads[2 + i] = b.size("Sub", total, pads[i]);
      }
      const bool keeps_size =
          strides[i] == 1 && (options.padding.automatic || pads[i] + pads[2 + i] + 1 == reach[i]);
      if (!keeps_size) output[1 + i] = kUnknown;
    }
  }

  /// How much of a size lies under its last stride.
  static std::int64_t last_stride(Builder& b, std::int64_t size, std::int64_t stride) {
    if (stride == 1) return 1;
    return b.size("Sub", size,
                  b.size("Mul", b.size("Div", b.size("Sub", size, 1), stride), stride));
  }
  bool is_fixed() const { return std::ranges::none_of(pads, is_symbol); }
  /// `x` with the padding, which the window then needs no more.
  Name padded(Builder& b, const Name& x, double value) const {
    return b.op("Pad", {x, b.vector({0, 0, pads[0], pads[1], 0, 0, pads[2], pads[3]}),
                        b.number(value, f32)});
  }

  Ints strides;
  /// Top, left, bottom and right.
  Ints pads;
  Ints reach{0, 0};
  Ints output;
};

AttributeMap attributes_of(const ConvOptions& options, const Ints& filter) {
  AttributeMap attributes{{"strides", both(options.strides)},
                          {"dilations", both(options.dilations)},
                          {"group", options.groups}};
  if (!is_symbol(filter[0]) && !is_symbol(filter[1]))
    attributes["kernel_shape"] = Ints{filter[0], filter[1]};
  return attributes;
}

/// The part of the last two axes of `x` that has those sizes and starts there.
Name cropped(Builder& b, const Name& x, const Ints& first, const Ints& sizes) {
  const Ints last{b.size("Add", first[0], sizes[0]), b.size("Add", first[1], sizes[1])};
  return b.op("Slice", {x, b.vector({first[0], first[1]}), b.vector(last), b.vector({2, 3})});
}

Terms transposed_convolution(const Use& u) {
  Builder& b = u.b;
  const ConvOptions& options = u.get<Convolving>().options;
  const Ints& filter = u[1].sizes;
  const Ints strides = both(options.strides);
  Ints image{u[0].sizes[0], 0, 0, b.size("Mul", filter[2], options.groups)};
  // `same` pads any whole number of strides alike.
  const Sliding s(b, u.inputs.size() > 2 ? u[2].sizes : Ints{1, strides[0], strides[1], 1}, filter,
                  options);
  Ints extra{0, 0};
  for (const int i : {0, 1}) {
    const std::int64_t whole =
        b.size("Add", b.size("Mul", b.size("Sub", u[0].sizes[1 + i], 1), strides[i]), s.reach[i]);
    image[1 + i] = options.padding.automatic ? b.size("Mul", u[0].sizes[1 + i], strides[i])
                                             : b.size("Sub", whole, s.pads[i] + s.pads[2 + i]);
    if (options.padding.automatic) extra[i] = b.size("Sub", strides[i], s.reach[i]);
  }
  AttributeMap attributes = attributes_of(options, filter);
  const Names inputs{operand(u, 0, kChannelsFirst), operand(u, 1, kOutputsFirst)};
  if (u.inputs.size() == 2 && s.is_fixed()) {
    attributes.insert({{"pads", s.pads}, {"output_padding", extra}});
    return result(u, b.op("ConvTranspose", inputs, attributes), image);
  }
  if (u.inputs.size() > 2) image = u[2].sizes;
  attributes["output_padding"] = Ints{strides[0] - 1, strides[1] - 1};
  return result(u,
                cropped(b, b.op("ConvTranspose", inputs, attributes), s.pads, {image[1], image[2]}),
                image);
}

/// A convolution over the batch, with the output's gradient for its filter.
Terms filter_gradient(const Use& u) {
  Builder& b = u.b;
  const ConvOptions& options = u.get<Convolving>().options;
  const Ints& image = u[0].sizes;
  const Ints& filter = u[2].sizes;
  const Layout batch_second{3, 0, 1, 2};
  Name x = operand(u, 0, batch_second);
  if (options.groups > 1) {
    x = b.op("Transpose", {b.reshape(x, {options.groups, filter[2], image[0], image[1], image[2]})},
             {{"perm", Ints{1, 0, 2, 3, 4}}});
    x = b.reshape(x, {filter[2], b.size("Mul", image[0], options.groups), image[1], image[2]});
  }
  const Name y = b.op(
      "Conv", {Sliding(b, image, filter, options).padded(b, x, 0), operand(u, 1, batch_second)},
      attributes_of({options.dilations, 0, options.strides, options.groups},
                    {u[1].sizes[1], u[1].sizes[2]}));
  return result(u, cropped(b, y, {0, 0}, filter), filter, {2, 3, 0, 1});
}

/// Pooling with no `ceil_mode`, on which ONNX's versions disagree, but with more padding.
struct Pooling : Sliding {
  Pooling(const Use& u, const Pool& pool)
      : Sliding(u.b, u[1].sizes, both(pool.window), options_of(pool)), overhang{0, 0, 0, 0} {
    if (!pool.options.ceil_mode || pool.options.padding.automatic) return;
    for (const int i : {0, 1}) overhang[2 + i] = std::min(strides[i], reach[i] - pads[2 + i]) - 1;
  }

  static ConvOptions options_of(const Pool& pool) {
    const auto [rows, columns] = pool.options.strides;
    return {{rows == 0 ? pool.window.height : rows, columns == 0 ? pool.window.width : columns},
            pool.options.padding};
  }
  /// For an image that has been padded already, or not.
  AttributeMap attributes(bool is_padded) const {
    Ints all = overhang;
    for (std::size_t i = 0; i < all.size() && !is_padded; ++i) all[i] += pads[i];
    return {{"kernel_shape", reach}, {"strides", strides}, {"pads", all}};
  }

  Ints overhang;
};

constexpr double kLowest = -std::numeric_limits<double>::infinity();

/// For each window, where in the image its maximum lies, counted over all its elements.
Name chosen(const Use& u, const Pooling& p) {
  Builder& b = u.b;
  const Name image = operand(u, 1, kChannelsFirst);
  if (p.is_fixed()) return b.emit("MaxPool", {image}, 2, p.attributes(false))[1];
  const Name all = b.op("Range", {b.scalar(0), b.scalar(b.product(u[1].sizes)), b.scalar(1)});
  const Name places = b.op("Pad", {b.reshape(all, permuted(u[1].sizes, kChannelsFirst)),
                                   b.vector(p.pads), "", b.vector({2, 3})});
  return b.op("Gather",
              {b.reshape(places, {kUnknown}),
               b.emit("MaxPool", {p.padded(b, image, kLowest)}, 2, p.attributes(true))[1]});
}

Terms max_pool(const Use& u) {
  Builder& b = u.b;
  const Pooling p(u, u.get<Pool>());
  const Name x = operand(u, 0, kChannelsFirst);
  if (u.node.inputs[0] != u.node.inputs[1])
    return result(u, b.op("Gather", {b.reshape(x, {kUnknown}), chosen(u, p)}), p.output);
  return result(
      u, b.op("MaxPool", {p.is_fixed() ? x : p.padded(b, x, kLowest)}, p.attributes(!p.is_fixed())),
      p.output);
}

Terms max_pool_gradient(const Use& u) {
  Builder& b = u.b;
  const Name sums = b.op("ScatterElements",
                         {b.full({b.product(u[1].sizes)}, 0, f32),
                          b.reshape(chosen(u, Pooling(u, u.get<Pool>())), {kUnknown}),
                          b.reshape(operand(u, 0, kChannelsFirst), {kUnknown})},
                         {{"reduction", "add"}});
  return result(u, b.reshape(sums, permuted(u[1].sizes, kChannelsFirst)), u[1].sizes);
}

/// For each window, the share of it that its average counts.
Name counted(const Use& u, const Pooling& p) {
  Builder& b = u.b;
  AttributeMap attributes = p.attributes(true);
  attributes["count_include_pad"] = 1;
  const Name ones = b.full({1, 1, u[1].sizes[1], u[1].sizes[2]}, 1, f32);
  return b.op("AveragePool", {p.padded(b, ones, u.get<Pool>().options.count_padding ? 1 : 0)},
              attributes);
}

Terms avg_pool(const Use& u) {
  Builder& b = u.b;
  const Pooling p(u, u.get<Pool>());
  const bool counts_padding = u.get<Pool>().options.count_padding;
  const Name x = operand(u, 0, kChannelsFirst);
  const bool is_direct = p.is_fixed() && (!counts_padding || std::ranges::max(p.overhang) == 0);
  AttributeMap attributes = p.attributes(!is_direct);
  attributes["count_include_pad"] = counts_padding || !is_direct ? 1 : 0;
  const Name y = b.op("AveragePool", {is_direct ? x : p.padded(b, x, 0)}, attributes);
  return result(u, is_direct ? y : b.op("Div", {y, counted(u, p)}), p.output);
}

Terms avg_pool_gradient(const Use& u) {
  Builder& b = u.b;
  const Pooling p(u, u.get<Pool>());
  const Ints& image = u[1].sizes;
  const Name shares =
      b.reshape(b.op("Div", {operand(u, 0, kChannelsFirst), counted(u, p)}),
                {b.size("Mul", image[0], image[3]), 1, u[0].sizes[1], u[0].sizes[2]});
  const Name filter =
      b.full({1, 1, p.reach[0], p.reach[1]}, 1 / static_cast<double>(b.product(p.reach)), f32);
  const Name spread =
      b.op("ConvTranspose", {shares, filter},
           {{"strides", p.strides}, {"output_padding", Ints{p.strides[0] - 1, p.strides[1] - 1}}});
  return result(
      u,
      b.reshape(cropped(b, spread, p.pads, {image[1], image[2]}), permuted(image, kChannelsFirst)),
      image);
}

}  // namespace

Terms convolution(const Use& u) {
  const ConvOptions& options = u.get<Convolving>().options;
  Sliding s(u.b, u[0].sizes, u[1].sizes, options);
  s.output[3] = u[1].sizes[3];
  Names inputs{operand(u, 0, kChannelsFirst), operand(u, 1, kOutputsFirst)};
  if (u.inputs.size() > 2) inputs.push_back(operand(u, 2, {0}));
  AttributeMap attributes = attributes_of(options, u[1].sizes);
  if (s.is_fixed()) {
    attributes["pads"] = s.pads;
  } else {
    inputs[0] = s.padded(u.b, inputs[0], 0);
  }
  return result(u, u.b.op("Conv", inputs, attributes), s.output);
}

Rules window_rules() {
  return {{"conv2d", convolution},
          {"conv2d_transpose", transposed_convolution},
          {"conv2d_filter_gradient", filter_gradient},
          {"max_pool", max_pool},
          {"max_pool_gradient", max_pool_gradient},
          {"avg_pool", avg_pool},
          {"avg_pool_gradient", avg_pool_gradient}};
}

}  // namespace freshet::internal::onnx::exporting
