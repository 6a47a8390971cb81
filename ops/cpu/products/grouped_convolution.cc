// Convolution in groups, by oneDNN, which gets one part of the batch for each thread.
#include <algorithm>

#include "core/tensor/storage.h"
#include "ops/cpu/products/onednn.h"
#include "ops/cpu/products/products.h"
#include "ops/defs/array/layout.h"

namespace freshet::internal::cpu {
namespace {

using Desc = dnnl::memory::desc;
using Dims = dnnl::memory::dims;
using Tag = dnnl::memory::format_tag;
constexpr auto kFloat = dnnl::memory::data_type::f32;
/// Nanoseconds of work that repay packing the filter once more, on another thread.
constexpr double kPartCost = 40'000;

std::int64_t image_size(const Window& w) {
  return w.rows.input * w.columns.input * w.input_channels;
}
std::int64_t output_size(const Window& w) {
  return w.rows.output * w.columns.output * w.output_channels;
}

Desc filter_layout(const Window& w, bool as_stored) {
  Dims dims{w.output_channels / w.groups, w.input_channels / w.groups, w.rows.window,
            w.columns.window};
  if (w.groups > 1) dims.insert(dims.begin(), w.groups);
  const Tag stored = w.groups > 1 ? Tag::hwigo : Tag::hwio;
  return {dims, kFloat, as_stored ? stored : Tag::any};
}

/// oneDNN 3 takes an operation's arguments directly, where 2 wraps them in a descriptor.
template <class Operation, class... Hint>
auto describe(const auto& arguments, const Hint&... hint) {
  return std::apply(
      [&](const auto&... argument) {
#if DNNL_VERSION_MAJOR >= 3
        return typename Operation::primitive_desc(cpu_engine(), argument..., hint...,
                                                  own_scratchpad());
#else
        return typename Operation::primitive_desc(typename Operation::desc(argument...),
                                                  own_scratchpad(), cpu_engine(), hint...);
#endif
      },
      arguments);
}

/// One pass over `batch` images. The filter is in a layout of oneDNN's choice.
struct Part {
  Part(ConvPass pass, const Window& w, std::int64_t batch) {
    const Desc image({batch, w.input_channels, w.rows.input, w.columns.input}, kFloat, Tag::nhwc);
    const Desc output({batch, w.output_channels, w.rows.output, w.columns.output}, kFloat,
                      Tag::nhwc);
    const std::tuple arguments{dnnl::algorithm::convolution_direct,
                               image,
                               filter_layout(w, false),
                               output,
                               Dims{w.rows.stride, w.columns.stride},
                               Dims{w.rows.dilation - 1, w.columns.dilation - 1},
                               Dims{w.rows.before, w.columns.before},
                               Dims{w.rows.after, w.columns.after}};
    const auto forward = describe<dnnl::convolution_forward>(
        std::tuple_cat(std::tuple(dnnl::prop_kind::forward_training), arguments));
    if (pass == ConvPass::forward) {
      packed = forward.weights_desc();
      call = {forward, {{DNNL_ARG_SRC, image}, {DNNL_ARG_WEIGHTS, packed}, {DNNL_ARG_DST, output}}};
    } else if (pass == ConvPass::image) {
      const auto backward = describe<dnnl::convolution_backward_data>(arguments, forward);
      packed = backward.weights_desc();
      call = {
          backward,
          {{DNNL_ARG_DIFF_DST, output}, {DNNL_ARG_WEIGHTS, packed}, {DNNL_ARG_DIFF_SRC, image}}};
    } else {
      const auto backward = describe<dnnl::convolution_backward_weights>(arguments, forward);
      packed = backward.diff_weights_desc();
      call = {
          backward,
          {{DNNL_ARG_SRC, image}, {DNNL_ARG_DIFF_DST, output}, {DNNL_ARG_DIFF_WEIGHTS, packed}}};
    }
    const Desc stored = filter_layout(w, true);
    reorder =
        pass == ConvPass::filter ? make_reorder(packed, stored) : make_reorder(stored, packed);
  }

  Desc packed;
  DnnlCall call;
  DnnlCall reorder;
};

class DnnlConvolution {
 public:
  DnnlConvolution(ConvPass pass, const Window& window, int threads) : pass_(pass), window_(window) {
    const OneThread one_thread;
    const auto worthwhile = static_cast<std::int64_t>(convolution_cost(window) / kPartCost);
    const std::int64_t count =
        std::clamp<std::int64_t>(worthwhile, 1, std::min<std::int64_t>(threads, window.batch));
    for (std::int64_t i = 0; i <= count; ++i) starts_.push_back(window.batch * i / count);
    for (std::int64_t i = 0; i < count; ++i)
      parts_.emplace_back(pass, window, starts_[i + 1] - starts_[i]);
  }

  void operator()(const KernelContext& c) const {
    const std::int64_t count = std::ssize(parts_);
    const std::int64_t size = c.output_tensor(0).size();
    // The first part's filter gradient goes to the output, and the others' are added to it in
    // order.
    const Tensor others = c.allocate(f32, {pass_ == ConvPass::filter ? count - 1 : 0, size});
    c.parallel_for(count, 1, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t i = first; i < last; ++i) run_part(c, i, others);
    });
    c.parallel_for(
        others.size() > 0 ? size : 0, kGrain, [&](std::int64_t first, std::int64_t last) {
          float* total = c.output<float>(0);
          for (std::int64_t i = 0; i < count - 1; ++i) {
            std::transform(total + first, total + last, raw<float>(others) + (i * size) + first,
                           total + first, std::plus<>());
          }
        });
  }

 private:
  void run_part(const KernelContext& c, std::int64_t i, const Tensor& others) const {
    const Part& part = parts_[i];
    const Tensor packed = c.allocate(u8, {static_cast<std::int64_t>(part.packed.get_size())});
    const std::int64_t image = starts_[i] * image_size(window_);
    const std::int64_t output = starts_[i] * output_size(window_);
    if (pass_ == ConvPass::filter) {
      part.call(c, {c.input<float>(0) + image, c.input<float>(1) + output, raw<void>(packed)});
      part.reorder(
          c, {raw<void>(packed),
              i == 0 ? c.output<float>(0) : raw<float>(others) + ((i - 1) * others.shape()[1])});
      return;
    }
    const bool forward = pass_ == ConvPass::forward;
    part.reorder(c, {c.input<float>(1), raw<void>(packed)});
    part.call(c, {c.input<float>(0) + (forward ? image : output), raw<void>(packed),
                  c.output<float>(0) + (forward ? output : image)});
  }

  ConvPass pass_;
  Window window_;
  std::vector<std::int64_t> starts_;
  std::vector<Part> parts_;
};

/// Whether the window is one pixel that skips some, with no padding.
bool only_subsamples(const Window& w) {
  const auto is_point = [](const Slide& s) {
    return s.window == 1 && s.before == 0 && s.after == 0;
  };
  return is_point(w.rows) && is_point(w.columns) && w.rows.stride * w.columns.stride > 1;
}

/// For such a window's filter gradient oneDNN 2.6 gathers the pixels itself, and with fewer
/// channels than a vector holds it overruns its scratchpad. So they are gathered here.
Kernel subsampled_filter_gradient(const Window& window, const Signature& s) {
  Window dense = window;
  for (Slide* slide : {&dense.rows, &dense.columns})
    *slide = {slide->output, 1, 1, 1, 0, 0, slide->output};
  const Type pixels{f32, window.output().with(3, window.input_channels)};
  const Attributes ranges =
      Slice{{{}, {.step = window.rows.stride}, {.step = window.columns.stride}}};
  const Signature slice{ranges, {s.inputs[0]}, {pixels}};
  return [subsample = strided_copy(slice_copies(slice), slice), pixels,
          convolve = DnnlConvolution(ConvPass::filter, dense, s.threads)](const KernelContext& c) {
    std::array tensors{c.input_tensor(0), c.allocate(f32, pixels.shape), c.input_tensor(1),
                       c.output_tensor(0)};
    run_on(c, subsample, std::span(tensors).first(2), 1);
    run_on(c, std::cref(convolve), std::span(tensors).subspan(1), 2);
  };
}

}  // namespace

Kernel grouped_convolution(ConvPass pass, const Window& window, const Signature& s) {
  if (pass == ConvPass::filter && only_subsamples(window))
    return subsampled_filter_gradient(window, s);
  return DnnlConvolution(pass, window, s.threads);
}

}  // namespace freshet::internal::cpu
