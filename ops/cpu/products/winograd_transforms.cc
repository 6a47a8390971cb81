// Winograd's matrices, worked out by the compiler, and their loops for each instruction set.
#include "ops/cpu/products/winograd_transforms.h"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/products/winograd_transforms.cc"
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

enum class Map : std::uint8_t { image, filter, output };

/// The finite points; the last point is infinity. Points near one, in pairs of reciprocals, lose
/// the fewest digits.
constexpr double point(int points, int i) {
  constexpr std::array kSix{0.0, 0.625, -0.625, 1.5, -1.5};
  constexpr std::array kEight{0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0};
  return points == 6 ? kSix.at(i) : kEight.at(i);
}

/// The product of (x - p) over the finite points but the one numbered `skipped`.
constexpr std::array<double, kLongestLine> polynomial(int points, int skipped) {
  std::array<double, kLongestLine> terms{1};
  for (int i = 0; i + 1 < points; ++i) {
    if (i == skipped) continue;
    for (int k = points - 1; k >= 0; --k)
      terms.at(k) = (k > 0 ? terms.at(k - 1) : 0) - (point(points, i) * terms.at(k));
  }
  return terms;
}

/// What joins the value at point `p` and pixel `k` of a line of `length`.
constexpr double coefficient(Map map, int points, int length, int p, int k) {
  if (points == 1) return 1;
  if (map == Map::image) return polynomial(points, p).at(k);
  if (p + 1 == points) return k + 1 == length ? 1 : 0;
  double value = 1;
  for (int i = 0; i < k; ++i) value *= point(points, p);
  for (int i = 0; i + 1 < points && map == Map::filter; ++i) {
    if (i != p) value /= point(points, p) - point(points, i);
  }
  return value;
}

template <Map M, int Points, int Length, bool ToPoints>
struct Line {
  using P = Pack<float>;
  static constexpr int kInputs = ToPoints ? Length : Points;
  static constexpr int kOutputs = ToPoints ? Points : Length;

  template <int Out, int In>
  static HWY_INLINE P add_term(P sum, P value) {
    constexpr auto kFactor = static_cast<float>(
        coefficient(M, Points, Length, ToPoints ? Out : In, ToPoints ? In : Out));
    if constexpr (kFactor == 0) return sum;
    return kFactor == 1 ? sum + value : P(hn::MulAdd(P(kFactor).v, value.v, sum.v));
  }

  template <int Out, int... In>
  static HWY_INLINE P combine(const std::array<P, kInputs>& values,
                              std::integer_sequence<int, In...> /*in*/) {
    P sum(-0.0F);  // which the compiler may drop, unlike 0
    ((sum = add_term<Out, In>(sum, values[In])), ...);
    return sum;
  }

  template <int... In, int... Out>
  static HWY_INLINE void run(const float* const* in, float* const* out, std::int64_t count,
                             std::integer_sequence<int, In...> inputs,
                             std::integer_sequence<int, Out...> /*outputs*/) {
    const std::array from{in[In]...};
    const std::array to{out[Out]...};
    std::int64_t i = 0;
    for (; i + P::kLanes <= count; i += P::kLanes) {
      const std::array<P, kInputs> values{P::load(from[In] + i)...};
      (combine<Out>(values, inputs).store(to[Out] + i), ...);
    }
    if (i == count) return;
    const std::array<P, kInputs> values{P::load(from[In] + i, count - i)...};
    (combine<Out>(values, inputs).store(to[Out] + i, count - i), ...);
  }

  static void apply(const float* const* in, float* const* out, std::int64_t count) {
    run(in, out, count, std::make_integer_sequence<int, kInputs>(),
        std::make_integer_sequence<int, kOutputs>());
  }
  static constexpr LineMap kMap{kInputs, kOutputs, apply};
};

template <int Outputs, int Window, int Points = Outputs + Window - 1>
WinogradAxis axis() {
  return {Outputs,
          Points,
          Line<Map::image, Points, Points, true>::kMap,
          Line<Map::filter, Points, Window, true>::kMap,
          Line<Map::output, Points, Outputs, false>::kMap,
          Line<Map::filter, Points, Window, false>::kMap,
          Line<Map::output, Points, Outputs, true>::kMap};
}

std::optional<WinogradAxis> find_axis(std::int64_t window, int tile) {
  if (window == 1) return axis<1, 1>();
  if (window == 3) return tile == 2 ? axis<2, 3>() : axis<4, 3>();
  if (window == 5) return axis<2, 5>();
  return window == 7 ? std::optional(axis<2, 7>()) : std::nullopt;
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {
namespace {

using Index = std::int64_t;

/// The channels that are mapped together.
constexpr Index kRun = 96;
constexpr Index kLine = kLongestLine * kRun;
alignas(64) constexpr std::array<float, kLine> kZeros{};

/// Some pixels of a line, of which those in [first, last) exist.
struct Run {
  float* data;
  Index offset;
  Index pitch;
  Index first;
  Index last;

  std::array<float*, kLongestLine> pointers(int count, const float* missing) const {
    std::array<float*, kLongestLine> all;
    for (int i = 0; i < count; ++i)
      all[i] = i >= first && i < last ? data + (offset + (i * pitch)) : const_cast<float*>(missing);
    return all;
  }
};

Run column_of(const Pixels& p, Index x, Index channel) {
  return {p.data, p.offset + (x * p.pitch) + channel, p.row_pitch, p.first.height, p.last.height};
}
Run row_of(const Pixels& p, Index y, Index channel) {
  return {p.data, p.offset + (y * p.row_pitch) + channel, p.pitch, p.first.width, p.last.width};
}

void map_line(const LineMap& map, const Run& from, const Run& to, Index count) {
  alignas(64) std::array<float, kLine> dropped;
  map.apply(from.pointers(map.inputs, kZeros.data()).data(),
            to.pointers(map.outputs, dropped.data()).data(), count);
}

void map_both_ways(const LineMap& down, const LineMap& across, const Pixels& from, const Pixels& to,
                   Index channel, Index count) {
  alignas(64) std::array<float, kLongestLine * kLine> storage;
  const Index left = std::max<Index>(from.first.width, 0);
  const Index right = std::min<Index>(from.last.width, across.inputs);
  const Pixels between{storage.data(), 0,         across.inputs * count,
                       count,          {0, left}, {down.outputs, right}};
  // Adjacent pixels go together if nothing lies between their channels.
  const Index width = from.pitch == count ? right - left : 1;
  for (Index x = left; x < right; x += width)
    map_line(down, column_of(from, x, channel), column_of(between, x, 0), width * count);
  for (Index y = std::max<Index>(to.first.height, 0);
       y < std::min<Index>(to.last.height, down.outputs); ++y)
    map_line(across, row_of(between, y, 0), row_of(to, y, channel), count);
}

}  // namespace

HWY_EXPORT(find_axis);

std::optional<WinogradAxis> winograd_axis(std::int64_t window, int tile) {
  return HWY_DYNAMIC_DISPATCH(find_axis)(window, tile);
}

void transform(const LineMap& down, const LineMap& across, const Pixels& from, const Pixels& to,
               std::int64_t channels) {
  const auto has_line = [](Index first, Index last) { return first <= 0 && last > 0; };
  const bool only_across =
      down.inputs == 1 && down.outputs == 1 && has_line(from.first.height, from.last.height);
  const bool only_down =
      across.inputs == 1 && across.outputs == 1 && has_line(from.first.width, from.last.width);
  const Index run = only_across || only_down ? kLine : kRun;
  for (Index channel = 0; channel < channels; channel += run) {
    const Index count = std::min(run, channels - channel);
    if (only_across) {
      map_line(across, row_of(from, 0, channel), row_of(to, 0, channel), count);
    } else if (only_down) {
      map_line(down, column_of(from, 0, channel), column_of(to, 0, channel), count);
    } else {
      map_both_ways(down, across, from, to, channel, count);
    }
  }
}

}  // namespace freshet::internal::cpu
#endif
