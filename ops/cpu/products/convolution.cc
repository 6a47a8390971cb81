// Convolution: the choice of kernel, and the plain loops that f64 is left with.
#include <algorithm>

#include "ops/cpu/products/products.h"

namespace freshet::internal::cpu {
namespace {

/// Adds the products that join one pixel of the image, one tap of the filter and one output pixel.
void add_products(const KernelContext& c, ConvPass pass, const Window& w, std::int64_t pixel,
                  std::int64_t tap, std::int64_t output_pixel) {
  const std::int64_t inputs = w.input_channels / w.groups;
  const auto* a = c.input<double>(0);
  const auto* b = c.input<double>(1);
  auto* result = c.output<double>(0);
  for (std::int64_t o = 0; o < w.output_channels; ++o) {
    const std::int64_t group = o / (w.output_channels / w.groups);
    const std::int64_t output = (output_pixel * w.output_channels) + o;
    for (std::int64_t i = 0; i < inputs; ++i) {
      const std::int64_t image = (pixel * w.input_channels) + (group * inputs) + i;
      const std::int64_t filter = (((tap * inputs) + i) * w.output_channels) + o;
      if (pass == ConvPass::forward) result[output] += a[image] * b[filter];
      if (pass == ConvPass::image) result[image] += a[output] * b[filter];
      if (pass == ConvPass::filter) result[filter] += a[image] * b[output];
    }
  }
}

void plain_convolution(const KernelContext& c, ConvPass pass, const Window& w) {
  const auto position = [](const Slide& s, std::int64_t output, std::int64_t tap) {
    return (output * s.stride) + (tap * s.dilation) - s.before;
  };
  for (std::int64_t output = 0; output < w.batch * w.rows.output * w.columns.output; ++output) {
    const std::int64_t line = output / w.columns.output;
    for (std::int64_t tap = 0; tap < w.rows.window * w.columns.window; ++tap) {
      const std::int64_t y = position(w.rows, line % w.rows.output, tap / w.columns.window);
      const std::int64_t x = position(w.columns, output % w.columns.output, tap % w.columns.window);
      if (y < 0 || y >= w.rows.input || x < 0 || x >= w.columns.input) continue;
      add_products(c, pass, w, (((line / w.rows.output * w.rows.input) + y) * w.columns.input) + x,
                   tap, output);
    }
  }
}

}  // namespace

double convolution_cost(const Window& w) {
  const std::int64_t taps = w.rows.window * w.columns.window * (w.input_channels / w.groups);
  return kNanosecondsPerMultiply * static_cast<double>(w.output().elements()) *
         static_cast<double>(taps);
}

Kernel convolution(ConvPass pass, const Window& w, const Signature& signature,
                   const Extras& given) {
  const bool empty = w.image().elements() == 0 || w.output().elements() == 0;
  const bool is_depthwise = w.groups == w.input_channels && w.groups == w.output_channels;
  const auto untiled = [&](const Signature& s) -> Kernel {
    if (s.dtype(0) == f32 && !empty) return grouped_convolution(pass, w, s);
    return [=](const KernelContext& c) {
      std::fill_n(c.output<std::byte>(0), c.output_tensor(0).bytes().size(), std::byte{0});
      if (!empty) plain_convolution(c, pass, w);
    };
  };
  const auto make = [&](const Signature& s, const Extras& extras) {
    const bool has_tiles = s.dtype(0) != f64 && !empty && (w.groups == 1 || is_depthwise);
    return has_tiles ? gemm_convolution(pass, w, s.dtype(0), extras) : finished(untiled, s, extras);
  };
  return guarded(make, signature.get<Convolving>().gradient, signature, given);
}

}  // namespace freshet::internal::cpu
