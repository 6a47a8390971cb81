// The CPU kernels. Each function prepares one for fixed shapes, which the shape rule has checked.
// None is asked for if all its outputs are empty, but inputs can be.
#pragma once

#include <freshet/primitive.h>

#include "core/tensor/elements.h"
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

/// An uninitialized tensor for this thread alone. A small one is where its last were, and so in
/// this core's cache and no other's.
Tensor scratch(const KernelContext& c, DType dtype, const Shape& shape);

/// As `converter`, but faster.
Converter vector_converter(DType from, DType to);
void convert_all(const KernelContext& c, const Tensor& from, const Tensor& to);
/// A copy in f32, if it has 16 bits.
Tensor widened(const KernelContext& c, const Tensor& tensor);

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

/// Over all axes but the last, of f32 or bf16: the sums, the sums of the squared distances from
/// their means, and the count.
Kernel moments(const Signature& s);

/// What a product is given beside its operands. It then gives
/// `clamp((product + offset) * scale + shift + residual)`, in f32 or bf16. Beside a first operand
/// in bf16, the second may be in f32.
struct Extras {
  /// Each is the number of an input, or 0. With the second operand packed, only a gradient needs
  /// more of that than its shape.
  int packed = 0;
  /// In f32, with an element for each column.
  int offset = 0;
  int scale = 0;
  int shift = 0;
  int residual = 0;
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();
  /// What a filter was packed for.
  int winograd_tile = 0;
  FRESHET_FIELDS(packed, offset, scale, shift, residual, low, high, winograd_tile)

  bool has_epilogue() const {
    return offset + scale + shift + residual > 0 || low > Extras().low || high < Extras().high;
  }
};

// These have the signature of the plain product.
Kernel matmul(const Signature& s, const Extras& extras = {});
Kernel strided_matmul(const Signature& s);
Kernel convolution(ConvPass pass, const Window& w, const Signature& signature,
                   const Extras& given = {});
Kernel winograd(ConvPass pass, const Window& window, const Signature& s, const Extras& extras = {});

/// One of several convolutions in a row. Its first operand is the result of the one before, if any.
struct Layer {
  Attributes convolving;
  /// Which of the kernel's inputs it has, that operand aside.
  std::vector<std::size_t> inputs;
  Extras extras;
  /// The result's.
  DType dtype;
};
std::vector<Window> windows_of(const std::vector<Layer>& layers, const Signature& s);
/// Takes a band of rows through all the layers at a time. Only the last may have a residual.
Kernel banded(const std::vector<Layer>& layers, const Signature& s);

/// Whether it is a few rows times a large transposed matrix, which packing would not speed up.
/// A gradient is not: its loop mostly keeps the packed matrix in the cache.
bool is_thin(const Signature& s);
/// If Winograd's algorithm suits the window and is faster, perhaps with its filter at hand: the
/// outputs along a tile that are best. Else 0.
int winograd_tile(const Window& window, DType dtype, bool is_packed);
double convolution_cost(const Window& window);

/// How a matrix or a filter is made ready for a product. The inputs are its elements and its shape.
struct Packing {
  /// The product's.
  DType dtype = f32;
  bool transposed = false;
  int winograd_tile = 0;
  FRESHET_FIELDS(dtype, transposed, winograd_tile)
};
Type packed_type(const Signature& s);
Kernel pack(const Signature& s);
/// Gives the elements back. It is empty if packing loses something.
std::function<void(const Tensor& packed, const Tensor& elements)> unpacker(const Signature& s);

Kernel pooling(PoolPass pass, const Window& window, bool count_padding, DType dtype);

}  // namespace freshet::internal::cpu
