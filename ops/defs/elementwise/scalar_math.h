// The words that the element-wise table uses, for single numbers on any device.
// cpu/pack-inl.h has them for vectors.
#pragma once

#include <cmath>
#include <concepts>

#include "core/tensor/message.h"
#include "core/tensor/numbers.h"

namespace freshet::internal::scalar {

using std::atan2;
using std::erf;
using std::exp;
using std::floor;
using std::log;
using std::log1p;
using std::pow;

using std::sqrt;
using std::tanh;

template <class A, class B>
FRESHET_HD auto where(bool condition, A a, B b) {
  return condition ? a : b;
}

template <class T, class F>
FRESHET_HD T by_lane(T a, F function) {
  return function(a);
}

/// Integers wrap around. Device code has no -fwrapv, so there only unsigned ones do.
template <class T>
using Wrapping = typename std::conditional_t<std::signed_integral<T>, std::make_unsigned<T>,
                                             std::type_identity<T>>::type;

template <class T>
FRESHET_HD T plus(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
}

template <class T>
FRESHET_HD T minus(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) - static_cast<Wrapping<T>>(b));
}

/// NaN wins.
template <class T>
FRESHET_HD T larger(T a, T b) {
  return a >= b || is_nan_number(a) ? a : b;
}

template <class T>
FRESHET_HD T smaller(T a, T b) {
  return a <= b || is_nan_number(a) ? a : b;
}

template <class T>
FRESHET_HD T quotient(T a, T b) {
  if constexpr (std::integral<T>) {
#ifndef __CUDA_ARCH__  // a CUDA kernel has looked already
    require(b != 0, "integer division by zero");
#endif
    if (std::is_signed_v<T> && b == T(-1)) return minus(T(0), a);  // the lowest value would trap
  }
  return static_cast<T>(a / b);
}

template <class T>
FRESHET_HD T modulo(T a, T b) {
  if constexpr (std::integral<T>) {
    return minus(
        a, static_cast<T>(static_cast<Wrapping<T>>(quotient(a, b)) * static_cast<Wrapping<T>>(b)));
  } else {
    return std::fmod(a, b);
  }
}

}  // namespace freshet::internal::scalar
