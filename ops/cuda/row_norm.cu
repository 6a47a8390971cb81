// Layer and RMS norm. A few threads share each row, and go over it once for each sum.
#include <bit>

#include "ops/cpu/kernels.h"
#include "ops/cuda/launch.h"

namespace freshet::internal::cuda {
namespace {

template <class T>
FRESHET_HD T chain(T g, T x) {
  return g == 0 ? g : g * x;
}

/// The rounds find a row's mean, its inverse deviation and, for a gradient, two more means. Each is
/// a phase in which the row's threads add up their shares, and one in which the first adds up
/// those.
template <class T, bool IsGradient>
struct Normalize {
  static constexpr int kRounds = IsGradient ? 4 : 2;
  using Found = std::array<T, 4>;
  struct Shared {
    std::array<T, kBlock> shares;
    std::array<Found, kBlock> rows;
  };

  FRESHET_HD static int phases() { return (2 * kRounds) + 1; }

  FRESHET_HD T term(int round, const Found& found, Index at, Index column) const {
    if (round == 0) return x[at];
    const T centered = x[at] - found[0];
    if (round == 1) return centered * centered;
    const T scaled = chain<T>(third[at], gamma[column]);
    return round == 2 ? chain(scaled, centered * found[1]) : scaled;
  }

  FRESHET_HD T conclude(int round, T total, Index row) const {
    const T mean = total / static_cast<T>(width);
    const T result = round == 1 ? 1 / std::sqrt(mean + epsilon) : centers || round == 2 ? mean : 0;
    if (IsGradient && round < 2) moments[(round * rows) + row] = result;
    return result;
  }

  FRESHET_HD T result(const Found& found, Index at, Index column) const {
    const T unit = (x[at] - found[0]) * found[1];
    if constexpr (IsGradient) {
      return chain(chain<T>(third[at], gamma[column]) - chain(found[2], unit) - found[3], found[1]);
    } else {
      return (unit * gamma[column]) + third[column];
    }
  }

  FRESHET_HD void operator()(Index block, int phase, int thread, Shared& shared) const {
    const int lane = thread % lanes;
    const Index row = (block * (kBlock / lanes)) + (thread / lanes);
    if (row >= rows) return;
    Found& found = shared.rows[thread / lanes];
    T total = 0;
    if (phase == 2 * kRounds) {
      for (Index i = lane; i < width; i += lanes)
        out[(row * width) + i] = result(found, (row * width) + i, i);
    } else if (phase % 2 == 0) {
      for (Index i = lane; i < width; i += lanes)
        total += term(phase / 2, found, (row * width) + i, i);
      shared.shares[thread] = total;
    } else if (lane == 0) {
      for (int i = 0; i < lanes; ++i) total += shared.shares[thread + i];
      found[phase / 2] = conclude(phase / 2, total, row);
    }
  }

  Index rows;
  Index width;
  int lanes;
  T epsilon;
  bool centers;
  Ptr<const T> x;
  Ptr<const T> gamma;
  /// Beta, or the result's gradient.
  Ptr<const T> third;
  Ptr<T> out;
  /// For a gradient: all rows' means, and then their inverse deviations.
  Ptr<T> moments;
};

template <class T, bool IsGradient>
void normalize(const KernelContext& c, const RowNorm& how, Index rows, Index width,
               const Tensor& moments) {
  constexpr Index kElementsPerLane = 8;
  constexpr Index kMostLanes = 64;
  const auto lanes = static_cast<int>(
      std::bit_ceil<std::uint64_t>(std::min(ceil_div(width, kElementsPerLane), kMostLanes)));
  for_blocks(c, ceil_div(rows, kBlock / lanes),
             Normalize<T, IsGradient>{rows, width, lanes, static_cast<T>(how.epsilon), how.centers,
                                      c.input<T>(0), c.input<T>(1), c.input<T>(2), c.output<T>(0),
                                      raw<T>(moments)});
}

/// From x, the result's gradient and the moments to the gradients of gamma and beta.
Fusion column_sums(DType dtype, Index rows, Index width) {
  const Region all{{width, 1}};
  const Region columns{{0, 1}};
  return {{rows, width},
          dtype,
          {{0, dtype, all}, {1, dtype, all}, {2, dtype, {{1, 0}}}, {2, dtype, {{1, 0}, rows}}},
          {{Elementwise::subtract, {0, 2}, dtype},
           {Elementwise::multiply, {4, 3}, dtype},
           {Elementwise::chain, {1, 5}, dtype}},
          {{0, dtype, columns, 6, true}, {1, dtype, columns, 1, true}}};
}

}  // namespace

Kernel row_norm(const Signature& s) {
  const Index width = s.shape(0)[-1];
  const Index rows = s.shape(0).elements() / width;
  return visit_float(s.dtype(0), [&, how = s.get<RowNorm>()]<class T>(T) -> Kernel {
    if (s.outputs.size() == 1)
      return [=](const KernelContext& c) { normalize<T, false>(c, how, rows, width, {}); };
    if (rows == 0) {
      return [](const KernelContext& c) {
        for (const int i : {1, 2}) fill_with_zeros(c, c.output_tensor(i));
      };
    }
    return [=, add_up = fusions(std::array{column_sums(dtype_of<T>(), rows, width)})](
               const KernelContext& c) {
      std::array tensors{c.input_tensor(0), c.input_tensor(2), c.allocate(dtype_of<T>(), {2, rows}),
                         c.output_tensor(1), c.output_tensor(2)};
      normalize<T, true>(c, how, rows, width, tensors[2]);
      cpu::run_on(c, add_up, tensors, 3);
    };
  });
}

}  // namespace freshet::internal::cuda
