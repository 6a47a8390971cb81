// Random numbers, alike on every device. Element i is a hash of the key and i, so any split of the
// work gives the same.
#pragma once

#include <freshet/primitive.h>

#include <cmath>
#include <limits>
#include <numbers>

#include "core/tensor/hash.h"
#include "core/tensor/portable.h"

namespace freshet::internal {

/// The top bits as a fraction in [0, 1), so that f32 and f64 draws agree to f32's precision.
template <class T>
FRESHET_HD T fraction(std::uint64_t bits) {
  constexpr int kDigits = std::numeric_limits<T>::digits;
  return static_cast<T>(static_cast<std::int64_t>(bits >> (64U - kDigits))) /
         static_cast<T>(std::uint64_t{1} << kDigits);
}

/// Box and Muller's transform.
FRESHET_HD double normal_from(std::uint64_t bits) {
  const double radius = std::sqrt(-2 * std::log(1 - fraction<double>(bits)));
  const double half_turns = 2 * fraction<double>(mix(bits, 1));
#ifdef __CUDA_ARCH__
  return radius * cospi(half_turns);  // which needs no stack
#else
  return radius * std::cos(std::numbers::pi * half_turns);
#endif
}

struct RandomDraw {
  /// For a replica's `shard` of an array of that shape.
  static RandomDraw of(bool normal, const Shape& shape, const Sharding& sharding, Shard shard) {
    if (!sharding.is_split()) return {normal};
    const std::int64_t row =
        sharding.inner * shape.axes(sharding.axis + 1, shape.rank()).elements();
    return {normal, shard.count * row, sharding.batch * row, shard.first * row};
  }

  bool normal;
  /// For a replica's share of an array: it has `run` elements of every `period`, from `start` on.
  /// A period of 0 stands for all of it.
  std::int64_t run = 0;
  std::int64_t period = 0;
  std::int64_t start = 0;
};

template <class T>
FRESHET_HD T random_element(std::int64_t key, std::int64_t i, const RandomDraw& draw) {
  if (draw.period > 0) i = (i / draw.run * draw.period) + draw.start + (i % draw.run);
  const std::uint64_t bits = mix(key, i);
  return draw.normal ? static_cast<T>(normal_from(bits)) : fraction<T>(bits);
}

}  // namespace freshet::internal
