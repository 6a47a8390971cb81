// Matrix products. A large one is packed into panels. A thin or batched one goes to oneDNN,
// with the output cut into one block for each thread.
#include <freshet/math.h>

#include "core/tensor/elements.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/cpu/products/onednn.h"
#include "ops/cpu/products/products.h"
#include "ops/cpu/walk.h"

namespace freshet::internal::cpu {
namespace {

/// Multiplications that repay a second thread.
constexpr std::int64_t kSplitWork = 1 << 20;
/// Blocks are whole vectors wide.
constexpr std::int64_t kBlockUnit = 16;

/// c[m, n] = a[m, k] · b[k, n], where a and b may be stored transposed.
struct Product {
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
void multiply(const Product& g, const T* a, const T* b, T* c) {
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
void multiply_block(Product g, std::int64_t size, std::int64_t index, const T* a, const T* b,
                    T* c) {
  const std::int64_t first = index * size;
  if (g.m > g.n) {
    g.m = std::min(size, g.m - first);
    multiply(g, a + g.a_at(first, 0), b, c + (first * g.c_stride));
  } else {
    g.n = std::min(size, g.n - first);
    multiply(g, a, b + g.b_at(0, first), c + first);
  }
}

/// Fewer rows, or fewer columns than a vector has, would not repay packing.
constexpr std::int64_t kPackedRows = 32;
constexpr std::int64_t kPackedColumns = 8;

/// `strides` are those of both operands and the result, along the axes of `out`.
Kernel by_blocks(const Signature& s, const Product& sizes, const Shape& out,
                 const std::vector<Strides>& strides) {
  const std::int64_t batch = out.elements() / (sizes.m * sizes.n);
  const std::int64_t work = sizes.m * sizes.n * std::min(sizes.k, kSplitWork);
  const std::int64_t longer = std::max(sizes.m, sizes.n);
  const std::int64_t wanted =
      std::clamp<std::int64_t>(work / kSplitWork, 1, ceil_div(s.threads, batch));
  const std::int64_t size = ceil_div(longer, wanted * kBlockUnit) * kBlockUnit;
  const std::int64_t blocks = ceil_div(longer, size);

  const Walk walk(out.axes(0, out.rank() - 2), strides);
  return visit_number(s.dtype(0), [&]<class T>(T) -> Kernel {
    return [=](const KernelContext& c) {
      c.parallel_for(batch * blocks, std::max<std::int64_t>(kSplitWork * blocks / (work + 1), 1),
                     [&](std::int64_t i, std::int64_t last) {
                       for (; i < last; ++i) {
                         const Offsets at = walk.offsets_of(i / blocks, 0);
                         multiply_block(sizes, size, i % blocks, c.input<T>(0) + at[0],
                                        c.input<T>(1) + at[1], c.output<T>(0) + at[2]);
                       }
                     });
    };
  });
}

Kernel plain_matmul(const Signature& s, const Extras& extras) {
  const auto [flip_a, flip_b, gradient] = s.get<Matmul>();
  const Shape& out = s.outputs[0].shape;
  const Product p{flip_a, flip_b, out[-2], out[-1], s.shape(0)[flip_a ? -2 : -1]};
  // Widening a matrix would cost what packing it does.
  const bool repays =
      (s.dtype(0) == bf16 || (s.dtype(0) == f32 && p.m >= kPackedRows)) && p.n >= kPackedColumns;
  if (extras.packed > 0 || (repays && out.rank() == 2 && !(flip_a && flip_b) && p.k > 0)) {
    if (flip_a) return tiled_transposed(Patches::of_matrix(p.k, p.m), p.n, extras);
    return tiled({{Patches::of_matrix(p.m, p.k), {0, 0, p.n}}},
                 Weights::of(s.shape(1), flip_b, s.dtype(0)), extras);
  }
  const auto untiled = [&](const Signature& wide) {
    if (is_thin(wide)) return thin_matmul();
    return by_blocks(wide, p, out,
                     {strides_of(s.shape(0), out.rank()), strides_of(s.shape(1), out.rank()),
                      strides_of(out, out.rank())});
  };
  return finished(untiled, s, extras);
}

}  // namespace

Kernel matmul(const Signature& s, const Extras& extras) {
  return guarded(plain_matmul, s.get<Matmul>().gradient, s, extras);
}

Kernel strided_matmul(const Signature& s) {
  const auto& how = s.get<StridedMatmul>();
  const int rank = s.shape(0).rank();
  std::vector<Strides> strides(3);
  std::vector<std::int64_t> out(rank);
  for (int i = 0; i < rank; ++i) {
    for (const int k : {0, 1}) strides[k][i] = strides_of(s.shape(k), rank)[how.orders[k][i]];
    strides[2][how.orders[2][i]] = strides_of(s.outputs[0].shape, rank)[i];
    out[how.orders[2][i]] = s.outputs[0].shape[i];
  }
  const auto [flip_a, flip_b, gradient] = how.product;
  Product sizes{flip_a, flip_b, out[rank - 2], out[rank - 1],
                how.permuted(0, s.shape(0))[flip_a ? -2 : -1]};
  // A single row has a stride of 0, which oneDNN would refuse.
  sizes.a_stride = std::max(sizes.a_stride, strides[0][rank - 2]);
  sizes.b_stride = std::max(sizes.b_stride, strides[1][rank - 2]);
  sizes.c_stride = std::max(sizes.c_stride, strides[2][rank - 2]);
  return guarded(
      [&](const Signature& own, const Extras&) { return by_blocks(own, sizes, out, strides); },
      gradient, s, {});
}

}  // namespace freshet::internal::cpu
