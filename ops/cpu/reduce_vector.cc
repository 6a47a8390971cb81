// The inner loops of reductions, compiled for each instruction set and chosen at run time.
#include "ops/cpu/reduce_vector.h"

#include <cstring>

#include "ops/defs/elementwise/scalar_math.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/reduce_vector.cc"
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

template <Fold F, class V>
HWY_INLINE V combine(V a, V b) {
  using scalar::larger;
  using scalar::smaller;
  if constexpr (F == Fold::sum) return a + b;
  return F == Fold::max ? larger(a, b) : smaller(a, b);
}

template <Fold F, class T>
HWY_INLINE T fold_all(const T* in, std::int64_t count) {
  using P = Pack<T>;
  constexpr T kIdentity = identity_of<T>(F);
  P total(kIdentity);
  for (std::int64_t i = 0; i < count; i += P::kLanes)
    total = combine<F>(total, P::load(in + i, count - i, kIdentity));
  if constexpr (F == Fold::sum) return sum_of_lanes(total);
  T result = kIdentity;
  for (const T lane : total.lanes()) result = combine<F>(result, lane);
  return result;
}

template <Fold F, class T>
void fold_rows(const T* in, std::int64_t rows, std::int64_t columns, T* out) {
  using P = Pack<T>;
  if (columns == 1) {
    *out = fold_all<F>(in, rows);
    return;
  }
  for (std::int64_t i = 0; i < columns; i += P::kLanes) {
    P total(identity_of<T>(F));
    for (std::int64_t row = 0; row < rows; ++row)
      total = combine<F>(total, P::load(in + (row * columns) + i, columns - i));
    total.store(out + i, columns - i);
  }
}

template <class T>
void centered_sums(const std::array<const T*, 4>& in, std::int64_t rows, std::int64_t columns,
                   T* out) {
  using P = Pack<T>;
  for (std::int64_t i = 0; i < columns; i += P::kLanes) {
    const std::int64_t left = columns - i;
    const P a_center = P::load(in[1] + i, left);
    const P b_center = P::load(in[3] + i, left);
    P sum(0);
    P products(0);
    for (std::int64_t at = i; at < rows * columns; at += columns) {
      const P a = P::load(in[0] + at, left) - a_center;
      sum = sum + a;
      products = products + (a * (P::load(in[2] + at, left) - b_center));
    }
    sum.store(out + i, left);
    products.store(out + columns + i, left);
  }
}

/// The sum of exp(in - top). The terms go to `out` too, unless it is null.
template <class T>
HWY_INLINE T sum_of_exponentials(const T* in, std::int64_t count, T top, T* out) {
  using P = Pack<T>;
  P total(0);
  for (std::int64_t i = 0; i < count; i += P::kLanes) {
    const P term = exp_below_one(P::load(in + i, count - i, -P::kInfinity) - P(top));
    if (out != nullptr) term.store(out + i, count - i);
    total = total + term;
  }
  return sum_of_lanes(total);
}

template <class T>
void softmax_row(const T* in, std::int64_t count, bool logarithm, T* out) {
  using P = Pack<T>;
  const T top = fold_all<Fold::max>(in, count);
  const T total = sum_of_exponentials(in, count, top, logarithm ? nullptr : out);
  const P factor(logarithm ? std::log(total) : 1 / total);
  for (std::int64_t i = 0; i < count; i += P::kLanes) {
    const P result = logarithm ? P::load(in + i, count - i) - P(top) - factor
                               : P::load(out + i, count - i) * factor;
    result.store(out + i, count - i);
  }
}

/// Rows this short, such as a pixel's classes, would leave most lanes idle. Each takes one lane.
constexpr std::int64_t kShortRow = 16;

template <class T>
struct ShortRows {
  using P = Pack<T>;

  /// It takes up to a lane's worth of the rows.
  ShortRows(const T* in, std::int64_t all, std::int64_t count) : rows(std::min(all, P::kLanes)) {
    for (std::int64_t k = 0; k < count; ++k) {
      for (std::int64_t r = 0; r < P::kLanes; ++r)
        shifted[k][r] = in[(std::min(r, rows - 1) * count) + k];
    }
    P top(-P::kInfinity);
    for (std::int64_t k = 0; k < count; ++k) top = larger(P::load(shifted[k].data()), top);
    for (std::int64_t k = 0; k < count; ++k) {
      const P below = P::load(shifted[k].data()) - top;
      const P term = exp_below_one(below);
      below.store(shifted[k].data());
      term.store(terms[k].data());
      total = total + term;
    }
  }

  std::int64_t rows;
  std::array<std::array<T, P::kLanes>, kShortRow> shifted;
  std::array<std::array<T, P::kLanes>, kShortRow> terms;
  P total{0};
};

template <class T>
void softmax_rows(const T* in, std::int64_t rows, std::int64_t count, bool logarithm, T* out) {
  const std::int64_t step = count > kShortRow ? 1 : Pack<T>::kLanes;
  for (; rows > 0; rows -= step, in += step * count, out += step * count) {
    if (count > kShortRow) {
      softmax_row(in, count, logarithm, out);
      continue;
    }
    const ShortRows<T> some(in, rows, count);
    const auto factors = (logarithm ? log(some.total) : Pack<T>(1) / some.total).lanes();
    for (std::int64_t r = 0; r < some.rows; ++r) {
      for (std::int64_t k = 0; k < count; ++k)
        out[(r * count) + k] =
            logarithm ? some.shifted[k][r] - factors[r] : some.terms[k][r] * factors[r];
    }
  }
}

template <class T>
void cross_entropy_rows(const T* in, std::int64_t rows, std::int64_t count,
                        const std::int64_t* labels, T* out) {
  for (std::int64_t row = 0; row < rows;) {
    const T* first = in + (row * count);
    if (count > kShortRow) {
      const T top = fold_all<Fold::max>(first, count);
      out[row] =
          std::log(sum_of_exponentials<T>(first, count, top, nullptr)) - (first[labels[row]] - top);
      ++row;
      continue;
    }
    const ShortRows<T> some(first, rows - row, count);
    const auto logs = log(some.total).lanes();
    for (std::int64_t r = 0; r < some.rows; ++r, ++row)
      out[row] = logs[r] - some.shifted[labels[row]][r];
  }
}

Magnitudes row_magnitudes(const float* in, std::int64_t rows, std::int64_t columns) {
  using P = Pack<float>;
  P least(P::kInfinity);
  P lowest(P::kInfinity);
  P most(0);
  P all(0);
  for (const float* end = in + (rows * columns); in < end; in += columns) {
    P total(0);
    for (std::int64_t i = 0; i < columns; i += P::kLanes)
      total = total + P(hn::Abs(P::load(in + i, columns - i).v));
    total = hn::SumOfLanes(P::Tag(), total.v);
    least = hn::Min(least.v, where(total > P(0), total, P(P::kInfinity)).v);
    lowest = hn::Min(lowest.v, total.v);
    most = hn::Max(most.v, total.v);
    all = all + total;
  }
  return {least.lanes()[0], std::isnan(all.lanes()[0]) ? all.lanes()[0] : most.lanes()[0],
          lowest.lanes()[0] == 0};
}

/// Whether no element has all the bits of `exponent`.
template <class Bits>
bool lack_bits(const void* elements, std::int64_t count, Bits exponent) {
  Bits found = 0;  // a loop with no exit becomes vector code
  for (std::int64_t i = 0; i < count; ++i) {
    Bits each;
    std::memcpy(&each, static_cast<const Bits*>(elements) + i, sizeof(each));
    found |= (each & exponent) == exponent ? 1 : 0;
  }
  return found == 0;
}

bool are_finite(DType dtype, const void* elements, std::int64_t count) {
  if (dtype == bf16) return lack_bits<std::uint16_t>(elements, count, 0x7f80);
  return dtype == f32 ? lack_bits<std::uint32_t>(elements, count, 0x7f800000)
                      : lack_bits(elements, count, std::uint64_t{0x7ff} << 52U);
}

template <class T>
ReduceLoops<T> all_loops() {
  return {{fold_rows<Fold::sum, T>, fold_rows<Fold::max, T>, fold_rows<Fold::min, T>},
          centered_sums<T>,
          softmax_rows<T>,
          cross_entropy_rows<T>};
}

ReduceLoops<float> float_loops() { return all_loops<float>(); }
ReduceLoops<double> double_loops() { return all_loops<double>(); }

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(float_loops);
HWY_EXPORT(double_loops);
HWY_EXPORT(row_magnitudes);
HWY_EXPORT(are_finite);

bool all_finite(DType dtype, const void* elements, std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(are_finite)(dtype, elements, count);
}

Magnitudes magnitudes(const float* in, std::int64_t rows, std::int64_t columns) {
  return HWY_DYNAMIC_DISPATCH(row_magnitudes)(in, rows, columns);
}

ReduceLoops<float> reduce_loops(float /*type*/) { return HWY_DYNAMIC_DISPATCH(float_loops)(); }
ReduceLoops<double> reduce_loops(double /*type*/) { return HWY_DYNAMIC_DISPATCH(double_loops)(); }

}  // namespace freshet::internal::cpu
#endif
