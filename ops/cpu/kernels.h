// The CPU kernels. Each function prepares one for fixed shapes, which the shape rule has checked.
// None is asked for if all its outputs are empty, but inputs can be.
#pragma once

#include <freshet/primitive.h>

#include "ops/elementwise.h"
#include "ops/window.h"

namespace freshet::internal::cpu {

/// Elements of simple work that repay a second thread.
constexpr std::int64_t kGrain = 32'768;
constexpr double kNanosecondsPerMultiply = 0.03;

/// How many items of `work` elements each make a grain.
constexpr std::int64_t grain_for(std::int64_t work) { return (kGrain / (work + 1)) + 1; }

/// Calls another kernel from within one, on `tensors`: its inputs, and then its outputs.
void run_on(const KernelContext& c, const Kernel& kernel, std::span<Tensor> tensors,
            std::size_t inputs);

using KernelMaker = std::function<Kernel(const Signature&)>;
/// Lets a kernel for f32 serve f16 and bf16: it computes in f32 and rounds its results once.
KernelMaker in_f32(KernelMaker make);

Kernel elementwise(Elementwise op, const Signature& s);
Kernel cast(const Signature& s);
Kernel random(const Type& type, bool normal);

Kernel broadcast(const Signature& s);
Kernel transpose(const Signature& s);
Kernel concat(const Signature& s);
Kernel split(const Signature& s);
Kernel slice(const Signature& s);
Kernel unslice(const Signature& s);
Kernel pad(const Signature& s);
Kernel gather(const Signature& s);
Kernel scatter(const Signature& s);

Kernel unstack(const Signature& s);
Kernel stack(const Signature& s);
Kernel list_zeros(const Signature& s);
Kernel list_add(const Signature& s);

enum class Fold : std::uint8_t { sum, max, min };
/// Folds the axes along which `result` would be broadcast to the input.
Kernel reduce(Fold fold, const Type& input, const Shape& result);
Kernel centered_sums(const Signature& s);
Kernel argmax(const Signature& s);
Kernel softmax(const Signature& s);
Kernel cross_entropy(const Signature& s);

Kernel matmul(const Signature& s);

/// What a convolution computes: its output, or the gradient of its image or of its filter.
enum class ConvPass : std::uint8_t { forward, image, filter };
Kernel convolution(ConvPass pass, const Window& window, const Signature& s);
double convolution_cost(const Window& window);

struct PoolPass {
  bool is_max;
  /// Whether it goes from the pooled shape back to the image's.
  bool spreads;
};
Kernel pooling(PoolPass pass, const Window& window, bool count_padding, DType dtype);

}  // namespace freshet::internal::cpu
