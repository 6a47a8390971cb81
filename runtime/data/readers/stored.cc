// Decoding stored elements.
#include "runtime/data/readers/stored.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/tensor/storage.h"

namespace freshet::internal {

static_assert(std::endian::native == std::endian::little);

std::optional<DType> Stored::dtype() const {
  if (kind == 'f' && (size == 2 || size == 4 || size == 8))
    return size == 2 ? f16 : size == 4 ? f32 : f64;
  if (kind == 'i' && std::has_single_bit(size) && size <= 8) return size == 8 ? i64 : i32;
  if (kind == 'u' && std::has_single_bit(size) && size <= 4)
    return size == 1 ? u8 : size == 2 ? i32 : i64;
  if (kind == 'I' && size == 1) return i8;
  if (kind == 'B' && size == 2) return bf16;
  return kind == 'b' && size == 1 ? std::optional(boolean) : std::nullopt;
}

Tensor Stored::decode(std::string_view bytes, const Shape& shape) const {
  return decode(shape, [&](std::span<char> to) { bytes.copy(to.data(), to.size()); });
}

Tensor Stored::decode(const Shape& shape, const std::function<void(std::span<char>)>& fill) const {
  Tensor tensor = uninitialized(*dtype(), shape);
  char* const bytes = raw<char>(tensor);
  const std::size_t width = size_of(tensor.dtype());
  fill({bytes, tensor.size() * size});
  if (width == size && (!big_endian || size == 1) && kind != 'b') return tensor;
  // From the back, an element that widens covers only those that have moved already.
  for (std::int64_t i = tensor.size(); i-- > 0;) {
    char* const out = bytes + (i * width);
    if (width != size) std::memmove(out, bytes + (i * size), size);
    if (big_endian) std::reverse(out, out + size);
    if (kind == 'b') *out = *out != 0 ? 1 : 0;
    const bool negative = kind == 'i' && (static_cast<unsigned char>(out[size - 1]) & 0x80U) != 0;
    std::fill(out + size, out + width, negative ? '\xff' : '\0');
  }
  return tensor;
}

Tensor permuted(const Tensor& tensor, const std::vector<int>& order) {
  const Shape& from = tensor.shape();
  const std::size_t size = size_of(tensor.dtype());
  Shape shape;
  std::vector<std::int64_t> strides;
  for (const int axis : order) {
    shape.push_back(from[axis]);
    strides.push_back(from.axes(axis + 1, from.rank()).elements());
  }
  Tensor result = uninitialized(tensor.dtype(), shape);
  std::vector<std::int64_t> position(order.size());
  std::int64_t source = 0;
  for (std::int64_t i = 0, count = result.size(); i < count; ++i) {
    std::memcpy(raw<char>(result) + (i * size), raw<char>(tensor) + (source * size), size);
    for (int axis = shape.rank(); axis-- > 0;) {
      source += strides[axis];
      if (++position[axis] < shape[axis]) break;
      source -= std::exchange(position[axis], 0) * strides[axis];
    }
  }
  return result;
}

}  // namespace freshet::internal
