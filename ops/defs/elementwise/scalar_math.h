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
    if (std::is_signed_v<T> && b == T(-1))
      return static_cast<T>(-a);  // the lowest value would trap
  }
  return static_cast<T>(a / b);
}

template <class T>
FRESHET_HD T modulo(T a, T b) {
  if constexpr (std::integral<T>) {
    return static_cast<T>(a - (quotient(a, b) * b));
  } else {
    return std::fmod(a, b);
  }
}

}  // namespace freshet::internal::scalar
