// The IDX format: two zero bytes, a type code, a rank, 32-bit sizes, and the elements; all
// big-endian.
#include <freshet/data.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/storage.h"
#include "runtime/data/file.h"

namespace freshet::data {

using namespace internal;

namespace {

template <class T>
T big_endian(const char* bytes) {
  std::array<char, sizeof(T)> copy{};
  std::copy_n(bytes, sizeof(T), copy.begin());
  if constexpr (std::endian::native == std::endian::little) std::ranges::reverse(copy);
  return std::bit_cast<T>(copy);
}

template <class Stored, class T = Stored>
Tensor read_elements(InputFile& file, const Shape& shape) {
  const std::size_t size = shape.elements() * sizeof(Stored);
  const std::string bytes = file.read(size + 1);
  if (bytes.size() < size) {
    file.fail("it is cut short: its shape {} needs {} bytes of data, and it has {}", shape, size,
              bytes.size());
  }
  if (bytes.size() > size) file.fail("it has more data than its shape {} holds", shape);
  Tensor tensor = uninitialized(dtype_of<T>(), shape);
  const char* next = bytes.data();
  for (T& element : tensor.mutable_data<T>())
    element = T{big_endian<Stored>(std::exchange(next, next + sizeof(Stored)))};
  return tensor;
}

Shape read_shape(InputFile& file, std::size_t rank) {
  const std::string sizes = file.read(4 * rank);
  if (sizes.size() < 4 * rank) file.fail("it is cut short within its header");
  Shape shape;
  try {
    for (std::size_t i = 0; i < rank; ++i)
      shape.push_back(big_endian<std::uint32_t>(&sizes[4 * i]));
  } catch (const Error& error) {
    file.fail("its header is damaged: {}", error.what());
  }
  return shape;
}

}  // namespace

Tensor read_idx(const std::string& path) {
  InputFile file(path);
  const std::string magic = file.read(4);
  if (magic.empty()) file.fail("it is empty");
  if (magic.size() < 4 || magic[0] != 0 || magic[1] != 0) {
    file.fail("it is not an IDX file, which starts with two zero bytes, a type and a rank");
  }
  const Shape shape = read_shape(file, static_cast<unsigned char>(magic[3]));
  switch (magic[2]) {
    case 0x08:
      return read_elements<std::uint8_t>(file, shape);
    case 0x09:
      return read_elements<std::int8_t, std::int32_t>(file, shape);
    case 0x0b:
      return read_elements<std::int16_t, std::int32_t>(file, shape);
    case 0x0c:
      return read_elements<std::int32_t>(file, shape);
    case 0x0d:
      return read_elements<float>(file, shape);
    case 0x0e:
      return read_elements<double>(file, shape);
    default:
      file.fail("{} is not an IDX element type",
                internal::hex(static_cast<unsigned char>(magic[2])));
  }
}

}  // namespace freshet::data
