// Matrix products. A large f32 one is packed into panels. A thin or batched one goes to oneDNN,
// with the output cut into one block for each thread.
#include <freshet/math.h>

#include "core/tensor/elements.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/cpu/products/gemm.h"
#include "ops/cpu/products/onednn.h"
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

Weights weights_of(const Shape& b, bool transposed) {
  return {1, b[transposed ? 1 : 0], b[transposed ? 0 : 1], transposed};
}

Kernel by_panels(const Product& p) {
  if (p.flip_a) {
    return
        [loops = gemm(), patches = Patches::of_matrix(p.k, p.m), n = p.n](const KernelContext& c) {
          loops.multiply_transposed(c, patches, c.input<float>(0), c.input<float>(1), n,
                                    c.output<float>(0));
        };
  }
  return [loops = gemm(), patches = Patches::of_matrix(p.m, p.k),
          weights = Weights{1, p.k, p.n, p.flip_b}](const KernelContext& c) {
    const Tensor packed = c.allocate(f32, {loops.packed_size(weights)});
    loops.pack(c, weights, c.input<float>(1), raw<float>(packed));
    loops.multiply(c, patches, c.input<float>(0), weights, raw<float>(packed),
                   {0, 0, weights.columns}, c.output<float>(0));
  };
}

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

}  // namespace

std::int64_t packed_size(const Signature& s) {
  return gemm().packed_size(weights_of(s.shape(0), s.get<Matmul>().transpose_b));
}

Kernel pack_matrix(const Signature& s) {
  return [loops = gemm(),
          weights = weights_of(s.shape(0), s.get<Matmul>().transpose_b)](const KernelContext& c) {
    loops.pack(c, weights, c.input<float>(0), c.output<float>(0));
  };
}

Kernel packed_matmul(const Signature& s) {
  Kernel product =
      [loops = gemm(), patches = Patches::of_matrix(s.shape(0)[0], s.shape(0)[1]),
       weights = Weights{1, s.shape(0)[1], s.outputs[0].shape[1], false}](const KernelContext& c) {
        loops.multiply(c, patches, c.input<float>(0), weights, c.input<float>(2),
                       {0, 0, weights.columns}, c.output<float>(0));
      };
  return chained(std::move(product), s.get<Matmul>().gradient, s, matmul(s));
}

Kernel matmul(const Signature& s) {
  const auto [flip_a, flip_b, gradient] = s.get<Matmul>();
  const Shape& out = s.outputs[0].shape;
  const Product sizes{flip_a, flip_b, out[-2], out[-1], s.shape(0)[flip_a ? -2 : -1]};
  if (is_thin(s)) return thin_matmul();
  if (s.dtype(0) == f32 && out.rank() == 2 && !(flip_a && flip_b) && sizes.k > 0 &&
      sizes.m >= kPackedRows && sizes.n >= kPackedColumns)
    return by_panels(sizes);
  return by_blocks(s, sizes, out,
                   {strides_of(s.shape(0), out.rank()), strides_of(s.shape(1), out.rank()),
                    strides_of(out, out.rank())});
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
  return chained(by_blocks(s, sizes, out, strides), gradient, s);
}

}  // namespace freshet::internal::cpu
