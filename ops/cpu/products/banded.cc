// Convolutions in a row, a band of an image at a time, so that what lies between stays in the
// cache. Neighbouring bands both compute the rows that they share.
#include "core/device/cpu/thread_pool.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/cpu/kernels.h"

namespace freshet::internal::cpu {
namespace {

using Index = std::int64_t;

/// Some rows of an image, or with `first` 0 a whole batch, and the kernels that compute them.
struct Band {
  struct Stage {
    Kernel kernel;
    Type output;
  };

  Band(const std::vector<Layer>& layers, std::vector<Window> windows, DType dtype, Index images,
       Index first, Index last)
      : first_output(first) {
    for (std::size_t i = layers.size(); i-- > 0;) {
      Slide& rows = windows[i].rows;
      const Index top = (first * rows.stride) - rows.before;
      const Index bottom =
          ((last - 1) * rows.stride) - rows.before + ((rows.window - 1) * rows.dilation) + 1;
      const bool is_whole = last - first == std::exchange(rows.output, last - first);
      std::tie(first, last) =
          is_whole ? std::pair(Index{0}, rows.input)
                   : std::pair(std::max<Index>(top, 0), std::min(bottom, rows.input));
      std::tie(windows[i].batch, rows.input, rows.before) =
          std::tuple(images, last - first, first - top);
    }
    std::tie(first_input, input) = std::pair(first, windows[0].image());
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const Window& w = windows[i];
      const Signature own{
          layers[i].convolving, {{dtype, w.image()}, {dtype, {}}}, {{layers[i].dtype, w.output()}}};
      stages.push_back({convolution(ConvPass::forward, w, own, layers[i].extras), own.outputs[0]});
      dtype = layers[i].dtype;
    }
  }

  void run(const KernelContext& c, const std::vector<Layer>& layers, Index image) const {
    // These count no references, which would be one cache line for all the threads.
    const auto part_of = [](const Tensor& all, const Shape& part, Index offset) {
      return TensorAccess::adopt(
          nullptr, raw<std::byte>(all) + (offset > 0 ? offset * size_of(all.dtype()) : 0),
          all.dtype(), part);
    };
    const auto rows_of = [&](const Tensor& all, const Shape& part, Index first) {
      return part_of(
          all, part,
          ((image * all.size()) / c.input_tensor(0).shape()[0]) + (first * part[2] * part[3]));
    };
    const bool is_alone = c.call().pool->threads() == 1;
    std::vector tensors{rows_of(c.input_tensor(0), input, first_input)};
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const auto& [dtype, shape, depth] = stages[i].output;
      for (const std::size_t each : layers[i].inputs)
        tensors.push_back(part_of(c.input_tensor(each), c.input_tensor(each).shape(), 0));
      if (const int residual = layers[i].extras.residual)
        tensors[residual] = rows_of(tensors[residual], shape, first_output);
      tensors.push_back(i + 1 == layers.size() ? rows_of(c.output_tensor(0), shape, first_output)
                        : is_alone             ? scratch(c, dtype, shape)
                                               : c.allocate(dtype, shape));
      run_on(c, stages[i].kernel, tensors, tensors.size() - 1);
      tensors.erase(tensors.begin(), tensors.end() - 1);
    }
  }

  Index first_output;
  Index first_input = 0;
  Shape input;
  std::vector<Stage> stages;
};

}  // namespace

std::vector<Window> windows_of(const std::vector<Layer>& layers, const Signature& s) {
  std::vector<Window> windows;
  for (const Layer& layer : layers)
    windows.push_back(convolution_window(windows.empty() ? s.shape(0) : windows.back().output(),
                                         s.shape(layer.inputs[0]),
                                         layer.convolving.get<Convolving>().options));
  return windows;
}

Kernel banded(const std::vector<Layer>& layers, const Signature& s) {
  constexpr Index kBytesOfBand = 512 << 10;
  constexpr Index kFewestRows = 7;
  const std::vector<Window> windows = windows_of(layers, s);
  Index bytes = 0;
  for (std::size_t i = 0; i + 1 < layers.size(); ++i)
    bytes += static_cast<Index>(byte_size(layers[i].dtype, windows[i].output().with(0, 1)));
  const Index batch = windows.back().batch;
  const Index rows = windows.back().rows.output;
  const Index sharing = ceil_div(s.threads, batch);
  const Index count =
      std::min(ceil_div(std::max<Index>(ceil_div(bytes, kBytesOfBand), 1), sharing) * sharing,
               rows / kFewestRows / sharing * sharing);
  if (count == 0)
    return [layers, whole = Band(layers, windows, s.dtype(0), batch, 0, rows)](
               const KernelContext& c) { whole.run(c, layers, 0); };
  std::vector<Band> bands;
  for (Index i = 0; i < count; ++i)
    bands.emplace_back(layers, windows, s.dtype(0), 1, rows * i / count, rows * (i + 1) / count);
  return [=, one_thread = std::make_shared<ThreadPool>(1)](const KernelContext& c) {
    KernelCall alone = c.call();
    alone.pool = one_thread.get();
    c.parallel_for(batch * count, 1, [&](Index i, Index last) {
      for (; i < last; ++i) bands[i % count].run(KernelContext(alone), layers, i / count);
    });
  };
}

}  // namespace freshet::internal::cpu
