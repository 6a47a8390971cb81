// Fourier transforms, as products in f64 with matrices of cosines and sines.
#include <numbers>

#include "runtime/io/onnx/import/call.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

/// Of [..., samples, 1 or 2], which is cut or filled up to `length`.
Value transformed(C c, const Value& signal, const Value& length, bool is_onesided) {
  constexpr std::int64_t kLongest = 4096;
  const std::int64_t parts = signal.shape()[signal.rank() - 1];
  require(parts == 1 || parts == 2, "its last axis must be 1 or 2 long, unlike that of {}",
          signal.shape());
  require(c.size(length).number <= kLongest, "it takes at most {} samples", kLongest);
  const bool inverts = c.flag("inverse");
  // ONNX's tests of that expect the rounding errors of one FFT in f32.
  require(!inverts || is_onesided, "an inverse that is not one-sided is not supported");
  const Value half = (length / 2) + 1;
  const Size taken = c.size(minimum(dim(signal, -2, i64), inverts ? half : length));
  const Value from = expand_dims(range(c.graph(), taken, i64), 1);
  const Value to = range(c.graph(), c.size(is_onesided && !inverts ? half : length), i64);
  const Value angles =
      cast((from * to) % length, f64) / cast(length, f64) * ((inverts ? 2 : -2) * std::numbers::pi);
  // The frequencies that are left out mirror those that are given.
  const Value scale = inverts ? (1 + cast(from > 0 && from * 2 < length, f64)) / cast(length, f64)
                              : ones(c.graph(), {}, f64);
  const Value x = cast(slice_at(signal, -2, 0, taken), f64);
  const auto times = [&](int part, const Value& matrix) {
    return matmul(gather(x, part, -1), matrix * scale);
  };
  Values y{times(0, cos(angles)), times(0, sin(angles))};
  if (parts == 2) y = {y[0] - times(1, sin(angles)), y[1] + times(1, cos(angles))};
  if (inverts) y.pop_back();
  return cast(stack(y, -1), c[0].dtype());
}

Terms fourier(C c) {
  const Ints given = c.numbers(2).value_or(Ints{c.integer("axis", c.opset < 20 ? 1 : -2)});
  require(given.size() == 1 && c[0].axis(given[0]) < c[0].rank() - 1,
          "it needs one axis before the last");
  const int axis = c[0].axis(given[0]);
  const Value x = move_axis(c.plain(0), axis, -2);
  const Value size = dim(x, -2, i64);
  const Value length = c.has(1)            ? cast(reshape(c.plain(1), {}), i64)
                       : c.flag("inverse") ? (size - 1) * 2
                                           : size;
  return move_axis(transformed(c, x, length, c.flag("onesided")), -2, axis);
}

Terms short_time(C c) {
  const Value x = c[0].rank() == 2 ? expand_dims(c.plain(0), 2) : c.plain(0);
  require(x.rank() == 3, "it takes a batch of signals, not {}", x.shape());
  const auto scalar = [&](std::size_t input) { return cast(reshape(c.plain(input), {}), i64); };
  const Value length = c.has(2) ? dim(c.plain(2), 0, i64) : c.has(3) ? scalar(3) : dim(x, 1, i64);
  const Size count = c.size(floor_divide(dim(x, 1, i64) - length, scalar(1)) + 1);
  const Value places = expand_dims(range(c.graph(), count, i64) * scalar(1), 1) +
                       range(c.graph(), c.size(length), i64);
  const Value frames = gather(x, places, 1);
  return transformed(c, c.has(2) ? frames * expand_dims(c.plain(2), 1) : frames, length,
                     c.flag("onesided", true));
}

constexpr std::array kOps = std::to_array<Translator>({
    {"DFT", "axis inverse onesided", fourier},
    {"STFT", "onesided", short_time},
});

}  // namespace

Translators spectral_ops() { return kOps; }

}  // namespace freshet::internal::onnx
