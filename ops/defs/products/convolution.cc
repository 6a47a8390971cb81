// Convolution. It and its two gradients are each other's adjoints, so all orders of gradient exist.
#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/records.h"
#include "ops/defs/registry.h"

namespace freshet {

using namespace internal;

namespace {

Value convolve(ConvPass pass, const Values& inputs, const Convolving& how);

/// The size of the image whose convolution has `size`, when nothing else says.
std::int64_t transposed_size(std::int64_t size, std::int64_t window, const ConvOptions& options,
                             std::int64_t Size2::* axis) {
  if (size < 0 || window < 0) return kUnknown;
  const Padding& padding = options.padding;
  const std::int64_t result = padding.automatic ? size * options.strides.*axis
                                                : ((size - 1) * options.strides.*axis) +
                                                      ((window - 1) * options.dilations.*axis) + 1 -
                                                      padding.before.*axis - padding.after.*axis;
  require(result >= 0, "the strides and padding leave an output of size {}", result);
  return result;
}

// The inputs are (image, filter), (output, filter, image's shape if known) or
// (image, output, filter's shape).
Window window_of(ConvPass pass, const Signature& s) {
  const auto& options = s.get<Convolving>().options;
  require_float(s, 0);
  require_same_dtype(s, 0, 1);
  if (pass == ConvPass::forward) return convolution_window(s.shape(0), s.shape(1), options);
  const Shape& output = s.shape(pass == ConvPass::image ? 0 : 1);
  const Shape& filter = s.shape(pass == ConvPass::image ? 1 : 2);
  Shape image = s.shape(pass == ConvPass::image ? s.inputs.size() - 1 : 0);
  if (s.inputs.size() == 2) {
    require(output.rank() == 4 && filter.rank() == 4,
            "it takes NHWC images and a filter of [height, width, outputs, inputs], not {} and {}",
            output, filter);
    image = {output[0], transposed_size(output[1], filter[0], options, &Size2::height),
             transposed_size(output[2], filter[1], options, &Size2::width),
             filter[2] < 0 ? kUnknown : filter[2] * std::max<std::int64_t>(options.groups, 0)};
  }
  const Window window = convolution_window(image, filter, options);
  require(compatible(window.output(), output), "the filter {} takes images of {}, not {}", filter,
          window.output(), output);
  return window;
}

Types infer(ConvPass pass, const Signature& s) {
  const Window w = window_of(pass, s);
  if (pass == ConvPass::forward) return {{s.dtype(0), w.output()}};
  if (pass == ConvPass::filter) return {{s.dtype(0), s.shape(2)}};
  return {{s.dtype(0), w.image()}};
}

Values gradient(ConvPass pass, const Backward& b) {
  const Value& g = b.gradients[0];
  const Value& first = b.inputs[0];
  const Value& second = b.inputs[1];
  const Convolving g_first{b.get<Convolving>().options, GradientIn::first};
  const Convolving g_second{g_first.options, GradientIn::second};
  if (pass == ConvPass::forward) {
    return {convolve(ConvPass::image, {g, second, shape_of(first)}, g_first),
            convolve(ConvPass::filter, {first, g, shape_of(second)}, g_second)};
  }
  if (pass == ConvPass::image) {
    return {convolve(ConvPass::forward, {g, second}, g_first),
            convolve(ConvPass::filter, {g, first, shape_of(second)}, g_first)};
  }
  return {convolve(ConvPass::image, {second, g, shape_of(first)}, g_second),
          convolve(ConvPass::forward, {first, g}, g_second)};
}

Primitive make_record(ConvPass pass, Primitive record) {
  record.attributes = Convolving{};
  record.infer = [pass](const Signature& s) { return infer(pass, s); };
  record.gradient = [pass](const Backward& b) { return gradient(pass, b); };
  record.split = [pass](const Splits& s) {
    return pass == ConvPass::filter ? s.along({0, 0}, {kPartial}) : s.along({0, kWhole, 0}, {0});
  };
  record.cpu = [pass](const Signature& s) { return cpu::convolution(pass, window_of(pass, s), s); };
  record.cuda = FRESHET_IF_CUDA([pass](const Signature& s) {
    return cuda::convolution(pass, window_of(pass, s), s.dtype(0), s.get<Convolving>().gradient);
  });
  record.cost = [pass](const Signature& s) { return cpu::convolution_cost(window_of(pass, s)); };
  record.traits.pure = true;
  return record;
}

Value convolve(ConvPass pass, const Values& inputs, const Convolving& how) {
  return apply_one(convolution_record(pass), inputs, how);
}

}  // namespace

Window internal::convolution_window(ConvPass pass, const Signature& s) {
  return window_of(pass, s);
}

const Primitive& internal::convolution_record(ConvPass pass) {
  static const std::array records{
      make_record(ConvPass::forward, {.name = "conv2d"}),
      make_record(ConvPass::image, {.name = "conv2d_transpose"}),
      make_record(ConvPass::filter, {.name = "conv2d_filter_gradient"})};
  return records.at(static_cast<std::size_t>(pass));
}

Value conv2d(const Arg& x, const Arg& filter, const ConvOptions& options) {
  return convolve(ConvPass::forward, {narrowed(x), narrowed(filter)}, {options});
}

Value conv2d_transpose(const Arg& x, const Arg& filter, const ConvOptions& options) {
  return convolve(ConvPass::image, {narrowed(x), narrowed(filter)}, {options});
}

Records internal::convolution_records() {
  return {&convolution_record(ConvPass::forward), &convolution_record(ConvPass::image),
          &convolution_record(ConvPass::filter)};
}

}  // namespace freshet
