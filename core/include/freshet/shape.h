// Shapes, whose sizes may be unknown until a run.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string>
#include <vector>

namespace freshet {

/// Up to eight sizes. A size of -1 is unknown; the rank is always known.
class Shape {
 public:
  static constexpr int kMaxRank = 8;
  static constexpr std::int64_t kUnknown = -1;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> sizes);
  Shape(const std::vector<std::int64_t>& sizes);

  int rank() const { return rank_; }
  /// The size along an axis; negative axes count from the end.
  std::int64_t operator[](int axis) const { return sizes_[index(axis)]; }
  /// Whether every size is known.
  bool known() const;
  /// The number of elements, or -1 if that is unknown.
  std::int64_t elements() const;
  /// `axis` counted from the front; an error if there is no such axis.
  int index(int axis) const {
    if (axis < -rank_ || axis >= rank_) no_such_axis(axis);
    return axis < 0 ? axis + rank_ : axis;
  }

  /// This shape with another size along `axis`.
  Shape with(int axis, std::int64_t size) const;
  /// The axes from `first` up to, but not including, `last`.
  Shape axes(int first, int last) const;
  void push_back(std::int64_t size);
  void append(const Shape& other);

  const std::int64_t* begin() const { return sizes_.data(); }
  const std::int64_t* end() const { return sizes_.data() + rank_; }
  friend bool operator==(const Shape&, const Shape&) = default;

 private:
  friend class Tensor;
  struct NoElements {};
  explicit Shape(NoElements /*tag*/) : rank_(1) {}  // [0], cheaply: tensors are moved in hot loops

  [[noreturn]] void no_such_axis(int axis) const;

  std::array<std::int64_t, kMaxRank> sizes_{};  // zero past the rank, so that == can be defaulted
  int rank_ = 0;
};

/// "[32, ?]".
std::string to_string(const Shape& shape);
std::ostream& operator<<(std::ostream& stream, const Shape& shape);

}  // namespace freshet
