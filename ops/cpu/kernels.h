// The CPU kernels. Each function prepares one for fixed shapes, which the shape rule has checked.
// None is asked for if all its outputs are empty, but inputs can be.
#pragma once

#include <freshet/primitive.h>

#include "ops/defs/array/random_bits.h"
#include "ops/defs/array/strided_copy.h"
#include "ops/defs/elementwise/elementwise.h"
#include "ops/defs/elementwise/fusion.h"
#include "ops/defs/elementwise/scalar_loop.h"
#include "ops/defs/products/products.h"
#include "ops/defs/products/window.h"
#include "ops/defs/reduce/folds.h"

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
Kernel fusion(const Fusion& fusion);
Kernel scalar_loop(const ScalarLoop& loop, const Signature& s);
Kernel random(const Type& type, const RandomDraw& draw);

Kernel strided_copy(const StridedCopies& work, const Signature& s);

/// Folds the axes along which `result` would be broadcast to the input.
Kernel reduce(Fold fold, const Type& input, const Shape& result);

/// A product of its first two inputs, with the gradient's zeros giving zero whatever they meet.
/// `exact` computes the same from those inputs alone, and is used only if one is not finite.
Kernel chained(Kernel product, GradientIn gradient, const Signature& s, Kernel exact = {});

Kernel matmul(const Signature& s);
Kernel strided_matmul(const Signature& s);
/// Whether it is a few rows times a large transposed matrix, which packing would not speed up.
/// A gradient is not: its loop mostly keeps the packed matrix in the cache.
bool is_thin(const Signature& s);
Kernel thin_matmul();
/// An f32 matrix in the form that `packed_matmul` takes as its third input, and that form's size.
/// The attribute of all three is the product's.
Kernel pack_matrix(const Signature& s);
std::int64_t packed_size(const Signature& s);
Kernel packed_matmul(const Signature& s);

Kernel convolution(ConvPass pass, const Window& window, const Signature& s);
/// For f32 and nothing empty: in one group, and in several.
Kernel gemm_convolution(ConvPass pass, const Window& window);
Kernel grouped_convolution(ConvPass pass, const Window& window, const Signature& s);
/// Whether Winograd's algorithm suits the window and is faster; the kernel is for f32.
bool winograd_pays(const Window& window);
Kernel winograd(ConvPass pass, const Window& window, GradientIn gradient, const Signature& s);
double convolution_cost(const Window& window);

Kernel pooling(PoolPass pass, const Window& window, bool count_padding, DType dtype);

}  // namespace freshet::internal::cpu
