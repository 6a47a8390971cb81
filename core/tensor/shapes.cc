// Shape, and reasoning about shapes with unknown sizes.
#include "core/tensor/shapes.h"

#include <algorithm>
#include <ostream>

#include "core/tensor/message.h"

namespace freshet {

using internal::require;

// Leaves room to multiply by an element's size, and to add sizes, without overflow.
constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;

Shape::Shape(std::initializer_list<std::int64_t> sizes) {
  for (const std::int64_t size : sizes) push_back(size);
}

Shape::Shape(const std::vector<std::int64_t>& sizes) {
  for (const std::int64_t size : sizes) push_back(size);
}

bool Shape::known() const { return std::find(begin(), end(), kUnknown) == end(); }

std::int64_t Shape::elements() const {
  std::int64_t product = 1;
  for (const std::int64_t size : *this) product *= size;
  return product == 0 || known() ? product : kUnknown;
}

Shape Shape::with(int axis, std::int64_t size) const {
  Shape result = axes(0, index(axis));
  result.push_back(size);
  result.append(axes(result.rank_, rank_));
  return result;
}

Shape Shape::axes(int first, int last) const {
  require(0 <= first && first <= last && last <= rank_, "{} has no axes {} to {}", *this, first,
          last);
  Shape result;
  result.rank_ = last - first;
  std::copy(begin() + first, begin() + last, result.sizes_.begin());
  return result;
}

void Shape::push_back(std::int64_t size) {
  require(rank_ < kMaxRank, "a shape can have at most {} axes", kMaxRank);
  require(size >= kUnknown, "{} is not a size; sizes are 0 or more, or -1 for unknown", size);
  std::int64_t room = kMaxElements;
  for (const std::int64_t earlier : *this) {
    if (earlier > 1) room /= earlier;
  }
  require(size <= room, "a size of {} after the sizes {} makes too many elements", size, *this);
  sizes_[rank_++] = size;
}

void Shape::append(const Shape& other) {
  for (const std::int64_t size : other) push_back(size);
}

void Shape::no_such_axis(int axis) const {
  internal::fail("there is no axis {} in the shape {}", axis, *this);
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const std::int64_t size : shape) {
    if (!text.empty()) text += ", ";
    text += size < 0 ? "?" : std::to_string(size);
  }
  return "[" + text + "]";
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  return stream << to_string(shape);
}

namespace internal {

bool compatible(const Shape& a, const Shape& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](std::int64_t x, std::int64_t y) { return compatible(x, y); });
}

Shape refine(const Shape& a, const Shape& b) {
  Shape result;
  for (int i = 0; i < a.rank(); ++i) result.push_back(std::max(a[i], b[i]));
  return result;
}

Shape relax(const Shape& a, const Shape& b) {
  Shape result;
  for (int i = 0; i < a.rank(); ++i) result.push_back(a[i] == b[i] ? a[i] : kUnknown);
  return result;
}

Shape broadcast(const Shape& a, const Shape& b) {
  Shape result;
  for (int i = std::max(a.rank(), b.rank()); i > 0; --i) {
    const std::int64_t x = i <= a.rank() ? a[-i] : 1;
    const std::int64_t y = i <= b.rank() ? b[-i] : 1;
    if (x == 1 || y == 1) {
      result.push_back(x * y);
    } else {
      require(compatible(x, y), "cannot broadcast {} with {}: the sizes {} and {} differ", a, b, x,
              y);
      result.push_back(std::max(x, y));
    }
  }
  return result;
}

}  // namespace internal
}  // namespace freshet
