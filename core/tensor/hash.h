// The hash behind all random bits.
#pragma once

#include <cstdint>

namespace freshet::internal {

/// Mixes two words into one whose bits look independent of both.
constexpr std::uint64_t mix(std::uint64_t a, std::uint64_t b) {
  const auto scramble = [](std::uint64_t z) {  // the SplitMix64 finalizer
    z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27U)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31U);
  };
  return scramble(scramble(a + 0x9e3779b97f4a7c15U) + (b * 0xd1b54a32d192ed03U));
}

}  // namespace freshet::internal
