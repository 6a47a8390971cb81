// The memory behind tensors, and the tensors that users never see: views, lists and bare shapes.
#pragma once

#include <freshet/primitive.h>
#include <freshet/tensor.h>

#include <atomic>
#include <cstddef>
#include <vector>

namespace freshet::internal {

constexpr std::size_t kAlignment = 64;

class Accelerator;

/// Reference-counted memory. It starts with one reference.
class Storage {
 public:
  explicit Storage(std::size_t bytes, Accelerator* memory = nullptr)
      : bytes_(bytes), memory_(memory) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  Storage(Storage&&) = delete;
  Storage& operator=(Storage&&) = delete;
  virtual ~Storage() = default;

  std::size_t bytes() const { return bytes_; }
  /// The GPU that holds it, or null for the host.
  Accelerator* memory() const { return memory_; }
  /// False while a copy from a GPU is still filling it.
  virtual bool has_arrived() { return true; }
  int references() const { return references_.load(std::memory_order_acquire); }
  void retain() { references_.fetch_add(1, std::memory_order_relaxed); }
  void release() noexcept {
    if (references_.fetch_sub(1, std::memory_order_acq_rel) == 1) dispose();
  }

 protected:
  /// Called when the last reference goes.
  virtual void dispose() noexcept { delete this; }

 private:
  std::atomic<int> references_ = 1;
  std::size_t bytes_;
  Accelerator* memory_;
};

struct TensorAccess {
  static void* data(const Tensor& tensor) { return tensor.data_; }
  static Storage* storage(const Tensor& tensor) { return tensor.storage_; }
  /// Takes over one reference to `storage`, which may be null.
  static Tensor adopt(Storage* storage, void* data, DType dtype, const Shape& shape);
  /// `tensor = Tensor()`, without the temporaries, which show in a step of small ops.
  static void clear(Tensor& tensor) {
    static const Tensor none;
    if (tensor.storage_ != nullptr) tensor.release();
    tensor.storage_ = nullptr;
    tensor.data_ = nullptr;
    tensor.shape_ = none.shape_;
    tensor.dtype_ = none.dtype_;
  }
};

inline Accelerator* memory_of(const Tensor& tensor) {
  const Storage* storage = TensorAccess::storage(tensor);
  return storage != nullptr ? storage->memory() : nullptr;
}

/// Whether nothing else can see the tensor's memory, so that it may be overwritten.
inline bool is_unique(const Tensor& tensor) {
  const Storage* storage = TensorAccess::storage(tensor);
  return storage != nullptr && storage->references() == 1;
}

/// The tensor's memory, whether it is shared or not.
template <class T>
T* raw(const Tensor& tensor) {
  return static_cast<T*>(TensorAccess::data(tensor));
}

std::size_t byte_size(DType dtype, const Shape& shape);
/// An uninitialized tensor on the heap.
Tensor uninitialized(DType dtype, const Shape& shape);
/// A tensor on the heap with `scalar` everywhere.
Tensor filled(const Tensor& scalar, const Shape& shape);
/// Part of `base`, from element `offset` on, without a copy.
Tensor view(const Tensor& base, const Shape& shape, std::int64_t offset = 0);
/// A tensor of dtype `none`.
Tensor bare_shape(const Shape& shape);

/// `tensor` as `dtype` if that is a float or keeps every value; else `tensor` itself.
Tensor converted_if_exact(const Tensor& tensor, DType dtype);

Tensor make_list(std::vector<Tensor> items);
/// The items of a list, or null for any other tensor.
std::vector<Tensor>* list_items(const Tensor& tensor);
/// The same, or an error: what a branch saves is not there unless it was taken.
std::vector<Tensor>& items_of(const Tensor& list);
/// `leaf(a, b)` for two tensors, or for each pair of tensors in two lists of one structure.
Tensor zip_lists(const Tensor& a, const Tensor& b,
                 const std::function<Tensor(const Tensor&, const Tensor&)>& leaf);
/// `leaf(tensor)` for a tensor, or for each tensor in a list.
Tensor map_list(const Tensor& list, const std::function<Tensor(const Tensor&)>& leaf);

}  // namespace freshet::internal
