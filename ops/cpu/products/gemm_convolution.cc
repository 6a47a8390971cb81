// Convolution as products of an image's patches.
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/cpu/products/products.h"

namespace freshet::internal::cpu {
namespace {

bool is_pointwise(const Window& w) {
  const auto keeps = [](const Slide& s) {
    return s.window == 1 && s.stride == 1 && s.before == 0 && s.output == s.input;
  };
  return keeps(w.rows) && keeps(w.columns);
}

Part forward_part(const Window& w) {
  const std::int64_t line = w.columns.output * w.output_channels;
  Part part{{w.batch,
             {w.rows.output, w.columns.output},
             {w.rows.input, w.columns.input},
             {w.rows.stride, w.columns.stride},
             w.input_channels,
             {},
             is_pointwise(w),
             w.columns.dilation == 1 ? w.columns.window : 1},
            {w.rows.output * line, line, w.output_channels}};
  for (std::int64_t y = 0; y < w.rows.window; ++y) {
    for (std::int64_t x = 0; x < w.columns.window; ++x) {
      part.patches.taps.push_back({(y * w.rows.dilation) - w.rows.before,
                                   (x * w.columns.dilation) - w.columns.before,
                                   (y * w.columns.window) + x});
    }
  }
  return part;
}

/// The image's pixels with the same remainders by the strides meet the same taps. Each such class
/// is a convolution of the output, with a stride of one.
std::vector<Part> image_parts(const Window& w) {
  const std::vector<Tap> taps = forward_part(w).patches.taps;
  const std::int64_t line = w.columns.input * w.input_channels;
  const std::int64_t down = w.rows.stride;
  const std::int64_t across = w.columns.stride;
  std::vector<Part> parts;
  for (std::int64_t y = 0; y < std::min(down, w.rows.input); ++y) {
    for (std::int64_t x = 0; x < std::min(across, w.columns.input); ++x) {
      Part part{{w.batch,
                 {ceil_div(w.rows.input - y, down), ceil_div(w.columns.input - x, across)},
                 {w.rows.output, w.columns.output},
                 1,
                 w.output_channels,
                 {},
                 is_pointwise(w)},
                {w.rows.input * line, down * line, across * w.input_channels,
                 (y * line) + (x * w.input_channels)}};
      for (const Tap& tap : taps) {
        if ((y - tap.y) % down == 0 && (x - tap.x) % across == 0)
          part.patches.taps.push_back({(y - tap.y) / down, (x - tap.x) / across, tap.index});
      }
      parts.push_back(std::move(part));
    }
  }
  return parts;
}

}  // namespace

Kernel gemm_convolution(ConvPass pass, const Window& w, DType dtype, const Extras& extras) {
  std::vector parts = pass == ConvPass::image ? image_parts(w) : std::vector{forward_part(w)};
  if (w.groups == 1 && pass == ConvPass::filter)
    return tiled_transposed(parts[0].patches, w.output_channels, extras);
  if (w.groups == 1) {
    const Shape filter{w.rows.window, w.columns.window, w.input_channels, w.output_channels};
    return tiled(std::move(parts), Weights::of(filter, pass == ConvPass::image, dtype), extras);
  }
  if (pass == ConvPass::filter) {
    return [parts, extras](const KernelContext& c) {
      finish_after(c, extras, [&](const Tensor& sums) {
        multiply_depthwise_transposed(c, parts[0].patches, c.input_tensor(0), c.input_tensor(1),
                                      raw<float>(sums));
      });
    };
  }
  return [parts, extras](const KernelContext& c) {
    const Tensor filter = widened(c, c.input_tensor(1));
    const Epilogue epilogue(c, extras);
    for (const Part& part : parts)
      multiply_depthwise(c, part.patches, c.input_tensor(0), raw<float>(filter), part.targets,
                         epilogue);
  };
}

}  // namespace freshet::internal::cpu
