// Matrix products: oneDNN's GEMM for f32, with the output cut into one block for each thread.
#include <freshet/math.h>

#include "core/elements.h"
#include "core/shapes.h"
#include "ops/cpu/onednn.h"
#include "ops/cpu/walk.h"

namespace freshet::internal::cpu {
namespace {

/// Multiplications that repay a second thread.
constexpr std::int64_t kSplitWork = 1 << 20;
/// Blocks are whole vectors wide.
constexpr std::int64_t kBlockUnit = 16;

/// c[m, n] = a[m, k] · b[k, n], where a and b may be stored transposed.
struct Gemm {
  bool flip_a;
  bool flip_b;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  std::int64_t a_stride = flip_a ? m : k;
  std::int64_t b_stride = flip_b ? k : n;
  std::int64_t c_stride = n;

  std::int64_t a_at(std::int64_t row, std::int64_t i) const {
    return flip_a ? (i * a_stride) + row : (row * a_stride) + i;
  }
  std::int64_t b_at(std::int64_t i, std::int64_t column) const {
    return flip_b ? (column * b_stride) + i : (i * b_stride) + column;
  }
};

template <class T>
void multiply(const Gemm& g, const T* a, const T* b, T* c) {
  if constexpr (std::is_same_v<T, float>) {
    if (g.k > 0) {
      const OneThread one_thread;
      dnnl::error::wrap_c_api(dnnl_sgemm(g.flip_a ? 'T' : 'N', g.flip_b ? 'T' : 'N', g.m, g.n, g.k,
                                         1, a, g.a_stride, b, g.b_stride, 0, c, g.c_stride),
                              "oneDNN could not multiply the matrices");
      return;
    }
  }
  for (std::int64_t row = 0; row < g.m; ++row) {
    T* out = c + (row * g.c_stride);
    std::fill_n(out, g.n, 0);
    for (std::int64_t i = 0; i < g.k; ++i) {
      const T factor = a[g.a_at(row, i)];
      for (std::int64_t column = 0; column < g.n; ++column)
        out[column] += factor * b[g.b_at(i, column)];
    }
  }
}

/// Block `index` of the output, cut along its longer side into blocks of `size`.
template <class T>
void multiply_block(Gemm g, std::int64_t size, std::int64_t index, const T* a, const T* b, T* c) {
  const std::int64_t first = index * size;
  if (g.m > g.n) {
    g.m = std::min(size, g.m - first);
    multiply(g, a + g.a_at(first, 0), b, c + (first * g.c_stride));
  } else {
    g.n = std::min(size, g.n - first);
    multiply(g, a, b + g.b_at(0, first), c + first);
  }
}

}  // namespace

Kernel matmul(const Signature& s) {
  const auto [flip_a, flip_b] = s.get<MatmulOptions>();
  const Shape& out = s.outputs[0].shape;
  const Gemm gemm{flip_a, flip_b, out[-2], out[-1], s.shape(0)[flip_a ? -2 : -1]};
  const std::int64_t batch = out.elements() / (gemm.m * gemm.n);
  const std::int64_t work = gemm.m * gemm.n * std::min(gemm.k, kSplitWork);
  const std::int64_t longer = std::max(gemm.m, gemm.n);
  const std::int64_t wanted =
      std::clamp<std::int64_t>(work / kSplitWork, 1, ceil_div(s.threads, batch));
  const std::int64_t size = ceil_div(longer, wanted * kBlockUnit) * kBlockUnit;
  const std::int64_t blocks = ceil_div(longer, size);

  const Walk walk(out.axes(0, out.rank() - 2),
                  {strides_of(s.shape(0), out.rank()), strides_of(s.shape(1), out.rank())});
  return visit_number(s.dtype(0), [&]<class T>(T) -> Kernel {
    return [=](const KernelContext& c) {
      c.parallel_for(batch * blocks, std::max<std::int64_t>(kSplitWork * blocks / (work + 1), 1),
                     [&](std::int64_t i, std::int64_t last) {
                       for (; i < last; ++i) {
                         const Offsets at = walk.offsets_of(i / blocks, 0);
                         multiply_block(gemm, size, i % blocks, c.input<T>(0) + at[0],
                                        c.input<T>(1) + at[1],
                                        c.output<T>(0) + (i / blocks * gemm.m * gemm.n));
                       }
                     });
    };
  });
}

}  // namespace freshet::internal::cpu
