// A Highway vector of floats with operators and full-range math. Included once for each target.
#if defined(FRESHET_OPS_CPU_PACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FRESHET_OPS_CPU_PACK_INL_H
#undef FRESHET_OPS_CPU_PACK_INL_H
#else
#define FRESHET_OPS_CPU_PACK_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/tensor/numbers.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
struct Pack {
  using Tag = hn::ScalableTag<T>;
  using Mask = hn::Mask<Tag>;
  static constexpr std::int64_t kLanes = hn::MaxLanes(Tag());
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  HWY_INLINE Pack(hn::Vec<Tag> lanes) : v(lanes) {}
  HWY_INLINE explicit Pack(T value) : v(hn::Set(Tag(), value)) {}

  /// Reads `count` elements if that is fewer than the lanes, and sets the rest to `fill`.
  static HWY_INLINE Pack load(const T* from, std::int64_t count = kLanes, T fill = 0) {
    if (count >= kLanes) return hn::LoadU(Tag(), from);
#if HWY_MEM_OPS_MIGHT_FAULT
    std::array<T, kLanes> lanes{};
    for (std::int64_t i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
    return hn::LoadU(Tag(), lanes.data());
#else
    const Mask mask = hn::FirstN(Tag(), count);
    return hn::IfThenElse(mask, hn::MaskedLoad(mask, Tag(), from), hn::Set(Tag(), fill));
#endif
  }

  HWY_INLINE void store(T* to, std::int64_t count = kLanes) const {
    if (count >= kLanes) return hn::StoreU(v, Tag(), to);
#if HWY_MEM_OPS_MIGHT_FAULT
    const std::array<T, kLanes> all = lanes();
    for (std::int64_t i = 0; i < count; ++i) to[i] = all[i];
#else
    hn::BlendedStore(v, hn::FirstN(Tag(), count), Tag(), to);
#endif
  }

  HWY_INLINE std::array<T, kLanes> lanes() const {
    std::array<T, kLanes> all{};
    hn::StoreU(v, Tag(), all.data());
    return all;
  }

  hn::Vec<Tag> v;
};

// clang-format off
template <class T> HWY_INLINE Pack<T> operator+(Pack<T> a, Pack<T> b) { return hn::Add(a.v, b.v); }
template <class T> HWY_INLINE Pack<T> operator-(Pack<T> a, Pack<T> b) { return hn::Sub(a.v, b.v); }
template <class T> HWY_INLINE Pack<T> operator*(Pack<T> a, Pack<T> b) { return hn::Mul(a.v, b.v); }
template <class T> HWY_INLINE Pack<T> operator/(Pack<T> a, Pack<T> b) { return hn::Div(a.v, b.v); }
template <class T> HWY_INLINE Pack<T> operator-(Pack<T> a) { return hn::Neg(a.v); }
template <class T> HWY_INLINE auto operator<(Pack<T> a, Pack<T> b) { return hn::Lt(a.v, b.v); }
template <class T> HWY_INLINE auto operator<=(Pack<T> a, Pack<T> b) { return hn::Le(a.v, b.v); }
template <class T> HWY_INLINE auto operator>(Pack<T> a, Pack<T> b) { return hn::Gt(a.v, b.v); }
template <class T> HWY_INLINE auto operator>=(Pack<T> a, Pack<T> b) { return hn::Ge(a.v, b.v); }
template <class T> HWY_INLINE auto operator==(Pack<T> a, Pack<T> b) { return hn::Eq(a.v, b.v); }
template <class T> HWY_INLINE Pack<T> quotient(Pack<T> a, Pack<T> b) { return a / b; }
template <class T> HWY_INLINE Pack<T> sqrt(Pack<T> a) { return hn::Sqrt(a.v); }
template <class T> HWY_INLINE Pack<T> floor(Pack<T> a) { return hn::Floor(a.v); }
// clang-format on

template <class T>
HWY_INLINE Pack<T> where(typename Pack<T>::Mask mask, Pack<T> a, Pack<T> b) {
  return hn::IfThenElse(mask, a.v, b.v);
}

template <class T>
HWY_INLINE auto is_nan(Pack<T> a) {
  return hn::Not(hn::Eq(a.v, a.v));
}

/// NaN wins.
template <class T>
HWY_INLINE Pack<T> larger(Pack<T> a, Pack<T> b) {
  return where(hn::Or(a >= b, is_nan(a)), a, b);
}

template <class T>
HWY_INLINE Pack<T> smaller(Pack<T> a, Pack<T> b) {
  return where(hn::Or(a <= b, is_nan(a)), a, b);
}

using Words = hn::ScalableTag<std::uint32_t>;

/// Up to a vector of bf16, each in the lower half of a word.
HWY_INLINE hn::Vec<Words> load_halves(const BFloat16* from, std::int64_t count) {
  const hn::Rebind<std::uint16_t, Words> tag;
  const auto* bits = reinterpret_cast<const std::uint16_t*>(from);
  if (count >= Pack<float>::kLanes) return hn::PromoteTo(Words(), hn::LoadU(tag, bits));
#if HWY_MEM_OPS_MIGHT_FAULT
  std::array<std::uint16_t, Pack<float>::kLanes> lanes{};
  for (std::int64_t i = 0; i < count; ++i) lanes[i] = bits[i];
  return hn::PromoteTo(Words(), hn::LoadU(tag, lanes.data()));
#else
  return hn::PromoteTo(Words(), hn::MaskedLoad(hn::FirstN(tag, count), tag, bits));
#endif
}

/// The same, of floats that are rounded as `BFloat16::from` does.
HWY_INLINE hn::Vec<Words> halves_of(Pack<float> x) {
  const Words tag;
  const auto bits = hn::BitCast(tag, x.v);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(tag, 1));
  return hn::IfThenElse(hn::RebindMask(tag, x == x),
                        hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(tag, 0x7fff)), odd)),
                        hn::Set(tag, 0x7fc0));
}
HWY_INLINE hn::Vec<Words> load_halves(const float* from, std::int64_t count) {
  return halves_of(Pack<float>::load(from, count));
}

HWY_INLINE Pack<float> from_halves(hn::Vec<Words> halves) {
  return hn::BitCast(Pack<float>::Tag(), hn::ShiftLeft<16>(halves));
}

// Floats from and to memory, which may hold them as bf16.
template <std::floating_point T>
HWY_INLINE Pack<T> load(const T* from, std::int64_t count) {
  return Pack<T>::load(from, count);
}
HWY_INLINE Pack<float> load(const BFloat16* from, std::int64_t count) {
  return from_halves(load_halves(from, count));
}
template <class T>
HWY_INLINE void store(Pack<T> x, T* to, std::int64_t count) {
  x.store(to, count);
}
HWY_INLINE void store(Pack<float> x, BFloat16* to, std::int64_t count) {
  const hn::Rebind<std::uint16_t, Words> tag;
  auto* bits = reinterpret_cast<std::uint16_t*>(to);
  const auto halves = hn::TruncateTo(tag, halves_of(x));
  if (count >= Pack<float>::kLanes) return hn::StoreU(halves, tag, bits);
#if HWY_MEM_OPS_MIGHT_FAULT
  std::array<std::uint16_t, Pack<float>::kLanes> lanes{};
  hn::StoreU(halves, tag, lanes.data());
  for (std::int64_t i = 0; i < count; ++i) bits[i] = lanes[i];
#else
  hn::BlendedStore(halves, hn::FirstN(tag, count), tag, bits);
#endif
}

/// For the rare functions that the C library does better over their whole range.
template <class T, class F>
HWY_INLINE Pack<T> by_lane(Pack<T> a, Pack<T> b, F function) {
  auto lanes = a.lanes();
  const auto others = b.lanes();
  for (std::size_t i = 0; i < lanes.size(); ++i) lanes[i] = function(lanes[i], others[i]);
  return Pack<T>::load(lanes.data());
}

template <class T, class F>
HWY_INLINE Pack<T> by_lane(Pack<T> a, F function) {
  return by_lane(a, a, [&](T x, T) { return function(x); });
}

// Without vector instructions, Highway's exp and tanh would convert a NaN to an integer.
constexpr bool kIsEmulated = HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128;

// Highway's functions are right only within a range; these add the rest of the line, and NaN.
template <class T>
HWY_INLINE Pack<T> exp(Pack<T> a) {
  if constexpr (kIsEmulated) return by_lane(a, [](T x) { return std::exp(x); });
  using P = Pack<T>;
  const P overflow(sizeof(T) == 4 ? 88.7228317 : 709.782712893384);
  return where(a <= overflow, P(hn::Exp(typename P::Tag(), a.v)), a + P(P::kInfinity));
}

/// `exp` for what is at most about 0, as a softmax's terms are, in half the time. In f32 it is
/// 2ⁿ · p(r), for a = n · ln 2 + r, and 0 where that would be subnormal.
template <class T>
HWY_INLINE Pack<T> exp_below_one(Pack<T> a) {
  if constexpr (kIsEmulated || sizeof(T) > 4) {
    return exp(a);
  } else {
    using P = Pack<T>;
    const typename P::Tag tag;
    // Adding this leaves n plus the exponent's bias in the lowest bits.
    const P rounder(0x1.8p23F + 127);
    const P biased = hn::MulAdd(a.v, P(1.44269504F).v, rounder.v);
    const P n = biased - rounder;
    const auto r = hn::MulAdd(n.v, P(2.12194440e-4F).v, hn::MulAdd(n.v, P(-0.693359375F).v, a.v));
    P fit(0.00137510915F);
    for (const T term : {0.00836900906F, 0.0416695474F, 0.166665177F, 0.499999885F, 1.0F, 1.0F})
      fit = hn::MulAdd(fit.v, r, P(term).v);
    const P power = hn::BitCast(
        tag, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<typename P::Tag>(), biased.v)));
    return hn::IfThenZeroElse(a < P(-87.3F), (fit * power).v);
  }
}

template <class T>
HWY_INLINE Pack<T> log(Pack<T> a) {
  using P = Pack<T>;
  const P outside = where(a == P(0), P(-P::kInfinity), P(std::numeric_limits<T>::quiet_NaN()));
  return where(a > P(0), where(a < P(P::kInfinity), P(hn::Log(typename P::Tag(), a.v)), a),
               outside);
}

template <class T>
HWY_INLINE Pack<T> log1p(Pack<T> a) {
  using P = Pack<T>;
  // The quotient makes up for the rounding of 1 + a.
  const P sum = a + P(1);
  return where(hn::Or(sum == P(1), a == P(P::kInfinity)), a, log(sum) * (a / (sum - P(1))));
}

template <class T>
HWY_INLINE Pack<T> tanh(Pack<T> a) {
  if constexpr (kIsEmulated) return by_lane(a, [](T x) { return std::tanh(x); });
  return where(is_nan(a), a, Pack<T>(hn::Tanh(typename Pack<T>::Tag(), a.v)));
}

/// In f32, 1 − exp(−x · p(x)), where p is a least-squares fit from 0 to 4, past which erf is 1.
template <class T>
HWY_INLINE Pack<T> erf(Pack<T> a) {
  if constexpr (kIsEmulated || sizeof(T) > 4) {
    return by_lane(a, [](T x) { return std::erf(x); });
  } else {
    using P = Pack<T>;
    const P x = hn::Min(hn::Abs(a.v), P(4).v);
    P fit(4.07075912e-05F);
    for (const T term : {-0.000380998113F, 0.00125173924F, 0.000205726649F, -0.0193217239F,
                         0.102814414F, 0.636616496F, 1.12837921F})
      fit = hn::MulAdd(fit.v, x.v, P(term).v);
    return where(is_nan(a), a, P(hn::CopySign(hn::Expm1(typename P::Tag(), (-x * fit).v), a.v)));
  }
}

// clang-format off
template <class T> Pack<T> pow(Pack<T> a, Pack<T> b) { return by_lane(a, b, [](T x, T y) { return std::pow(x, y); }); }
template <class T> Pack<T> atan2(Pack<T> a, Pack<T> b) { return by_lane(a, b, [](T y, T x) { return std::atan2(y, x); }); }
template <class T> Pack<T> modulo(Pack<T> a, Pack<T> b) { return by_lane(a, b, [](T x, T y) { return std::fmod(x, y); }); }
// clang-format on

template <class T>
HWY_INLINE T sum_of_lanes(Pack<T> a) {
  return hn::GetLane(hn::SumOfLanes(typename Pack<T>::Tag(), a.v));
}

}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
