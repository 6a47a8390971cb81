// Dense, row-major arrays: what a session is fed and what it returns.
#pragma once

#include <freshet/dtype.h>
#include <freshet/error.h>
#include <freshet/shape.h>

#include <initializer_list>
#include <span>
#include <utility>
#include <vector>

namespace freshet {
namespace internal {
class Storage;
struct TensorAccess;
}  // namespace internal

/// A value type. Copies share memory until one of them asks for mutable data.
class Tensor {
 public:
  /// An f32 tensor of shape [0].
  Tensor() = default;
  /// Zeros.
  Tensor(DType dtype, const Shape& shape);
  /// A scalar.
  template <Element T>
  Tensor(T value) : Tensor(dtype_of<T>(), Shape{}) {
    *static_cast<T*>(data_) = value;
  }
  /// A copy of `values`, in row-major order.
  template <Element T>
  Tensor(const std::vector<T>& values, const Shape& shape)
      : Tensor(dtype_of<T>(), holding(shape, values.size())) {
    T* next = static_cast<T*>(data_);
    for (const T value : values) *next++ = value;
  }
  template <Element T>
  Tensor(std::initializer_list<T> values, const Shape& shape)
      : Tensor(std::vector<T>(values), shape) {}
  /// A copy of `values`, of rank 1.
  template <Element T>
  Tensor(const std::vector<T>& values)
      : Tensor(values, Shape{static_cast<std::int64_t>(values.size())}) {}

  Tensor(const Tensor& other);
  Tensor(Tensor&& other) noexcept { swap(other); }
  Tensor& operator=(const Tensor& other) {
    Tensor(other).swap(*this);
    return *this;
  }
  Tensor& operator=(Tensor&& other) noexcept {
    Tensor(std::move(other)).swap(*this);
    return *this;
  }
  ~Tensor() {
    if (storage_ != nullptr) release();
  }
  void swap(Tensor& other) noexcept {
    std::swap(storage_, other.storage_);
    std::swap(data_, other.data_);
    std::swap(shape_, other.shape_);
    std::swap(dtype_, other.dtype_);
  }

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  /// The number of elements.
  std::int64_t size() const { return shape_.elements(); }

  /// The elements; `T` must match the dtype.
  template <Element T>
  std::span<const T> data() const {
    return {static_cast<const T*>(data_), count_as(dtype_of<T>())};
  }
  /// The elements, for writing. The span is good until the tensor is next copied or fed.
  template <Element T>
  std::span<T> mutable_data() {
    const std::size_t count = count_as(dtype_of<T>());
    unshare();
    return {static_cast<T*>(data_), count};
  }
  /// The elements' memory, whatever the dtype.
  std::span<const std::byte> bytes() const;
  /// The only element, converted to `T`.
  template <Element T>
  T item() const {
    require_one_element();
    return to(dtype_of<T>()).template data<T>()[0];
  }
  /// The elements, converted to `T`.
  template <Element T>
  std::vector<T> to_vector() const {
    const Tensor converted = to(dtype_of<T>());
    return {converted.data<T>().begin(), converted.data<T>().end()};
  }

  /// The elements as another dtype. Floats round to nearest, or toward zero into an integer's
  /// range.
  Tensor to(DType dtype) const;
  /// The same elements under another shape.
  Tensor reshaped(const Shape& shape) const;
  /// The rows from `first` up to, but not including, `last`.
  Tensor rows(std::int64_t first, std::int64_t last) const;

 private:
  friend class KernelContext;
  friend struct internal::TensorAccess;

  static Shape holding(const Shape& shape, std::size_t count);
  std::size_t count_as(DType dtype) const;
  void require_one_element() const;
  void unshare();
  void release() noexcept;

  internal::Storage* storage_ = nullptr;
  void* data_ = nullptr;
  Shape shape_ = Shape(Shape::NoElements{});
  DType dtype_ = f32;
};

/// "f32[2, 2] [[1, 2], [3, 4]]". Of a large tensor it shows the three entries at each end of an
/// axis.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

}  // namespace freshet
