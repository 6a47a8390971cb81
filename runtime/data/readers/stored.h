// Elements as files store them.
#pragma once

#include <freshet/tensor.h>

#include <functional>
#include <optional>
#include <string_view>

namespace freshet::internal {

/// An element type in NumPy's terms: a kind of 'f', 'i', 'u' or 'b', or 'B' for bfloat16,
/// or 'I' for a signed byte that stays one.
struct Stored {
  char kind;
  std::size_t size;
  bool big_endian = false;

  /// What holds all its values, if anything does.
  std::optional<DType> dtype() const;
  /// `bytes` are as many as `shape` needs.
  Tensor decode(std::string_view bytes, const Shape& shape) const;
  /// `fill` writes the stored bytes, straight into the tensor's memory.
  Tensor decode(const Shape& shape, const std::function<void(std::span<char>)>& fill) const;
};

/// A copy of `tensor` whose axis i is its axis `order[i]`.
Tensor permuted(const Tensor& tensor, const std::vector<int>& order);

}  // namespace freshet::internal
