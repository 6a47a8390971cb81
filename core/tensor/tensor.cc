// Tensor and its storage.
#include <cstdlib>
#include <cstring>
#include <memory>

#include "core/tensor/elements.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"

namespace freshet {
namespace internal {
namespace {

class HeapStorage final : public Storage {
 public:
  explicit HeapStorage(std::size_t bytes)
      : Storage(bytes),
        memory_(std::aligned_alloc(kAlignment, (bytes + kAlignment) / kAlignment * kAlignment),
                &std::free) {
    require(memory_ != nullptr, "out of memory: cannot allocate a tensor of {} bytes", bytes);
  }
  void* data() const { return memory_.get(); }

 private:
  std::unique_ptr<void, void (*)(void*)> memory_;
};

struct ListStorage final : Storage {
  explicit ListStorage(std::vector<Tensor> tensors) : Storage(0), items(std::move(tensors)) {}
  std::vector<Tensor> items;
};

}  // namespace

Tensor TensorAccess::adopt(Storage* storage, void* data, DType dtype, const Shape& shape) {
  Tensor tensor;
  tensor.storage_ = storage;
  tensor.data_ = data;
  tensor.dtype_ = dtype;
  tensor.shape_ = shape;
  return tensor;
}

std::size_t byte_size(DType dtype, const Shape& shape) {
  return size_of(dtype) * static_cast<std::size_t>(shape.elements());
}

Tensor uninitialized(DType dtype, const Shape& shape) {
  require(shape.known(), "a tensor cannot have the shape {}: every size must be known", shape);
  auto storage = std::make_unique<HeapStorage>(byte_size(dtype, shape));
  void* data = storage->data();
  return TensorAccess::adopt(storage.release(), data, dtype, shape);
}

Tensor filled(const Tensor& scalar, const Shape& shape) {
  Tensor tensor = uninitialized(scalar.dtype(), shape);
  auto* next = raw<std::byte>(tensor);
  for (std::int64_t i = tensor.size(); i > 0; --i)
    next = std::ranges::copy(scalar.bytes(), next).out;
  return tensor;
}

Tensor view(const Tensor& base, const Shape& shape, std::int64_t offset) {
  Storage* storage = TensorAccess::storage(base);
  if (storage != nullptr) storage->retain();
  return TensorAccess::adopt(storage, raw<std::byte>(base) + (offset * size_of(base.dtype())),
                             base.dtype(), shape);
}

Tensor bare_shape(const Shape& shape) {
  return TensorAccess::adopt(nullptr, nullptr, DType::none, shape);
}

Tensor converted_if_exact(const Tensor& tensor, DType dtype) {
  const bool keeps_values =
      is_float(dtype) || tensor.to(dtype).to_vector<double>() == tensor.to_vector<double>();
  return tensor.to(keeps_values ? dtype : tensor.dtype());
}

Tensor make_list(std::vector<Tensor> items) {
  return TensorAccess::adopt(std::make_unique<ListStorage>(std::move(items)).release(), nullptr,
                             DType::none, {});
}

std::vector<Tensor>* list_items(const Tensor& tensor) {
  auto* list = dynamic_cast<ListStorage*>(TensorAccess::storage(tensor));
  return list != nullptr ? &list->items : nullptr;
}

std::vector<Tensor>& items_of(const Tensor& list) {
  std::vector<Tensor>* items = list_items(list);
  require(items != nullptr, "its list was never made");
  return *items;
}

Tensor zip_lists(const Tensor& a, const Tensor& b,
                 const std::function<Tensor(const Tensor&, const Tensor&)>& leaf) {
  const std::vector<Tensor>* items = list_items(a);
  if (items == nullptr) {
    require(a.size() == 0 || (a.shape() == b.shape() && a.dtype() == b.dtype()),
            "the lists' items differ");
    return leaf(a, b);
  }
  std::vector<Tensor> results;
  results.reserve(items->size());
  for (const Tensor& item : *items)
    results.push_back(zip_lists(item, items_of(b).at(results.size()), leaf));
  return make_list(std::move(results));
}

Tensor map_list(const Tensor& list, const std::function<Tensor(const Tensor&)>& leaf) {
  return zip_lists(list, list, [&](const Tensor& item, const Tensor&) { return leaf(item); });
}

}  // namespace internal

using internal::require;

Tensor::Tensor(DType dtype, const Shape& shape) : Tensor(internal::uninitialized(dtype, shape)) {
  std::memset(data_, 0, bytes().size());
}

Tensor::Tensor(const Tensor& other)
    : storage_(other.storage_), data_(other.data_), shape_(other.shape_), dtype_(other.dtype_) {
  if (storage_ != nullptr) storage_->retain();
}

std::span<const std::byte> Tensor::bytes() const {
  return {static_cast<const std::byte*>(data_), internal::byte_size(dtype_, shape_)};
}

Tensor Tensor::to(DType dtype) const {
  if (dtype == dtype_) return *this;
  Tensor result = internal::uninitialized(dtype, shape_);
  internal::converter(dtype_, dtype)(data_, result.data_, size());
  return result;
}

Tensor Tensor::reshaped(const Shape& shape) const {
  return internal::view(*this, holding(shape, size()));
}

Tensor Tensor::rows(std::int64_t first, std::int64_t last) const {
  require(shape_.rank() > 0 && 0 <= first && first <= last && last <= shape_[0],
          "a tensor of shape {} has no rows {} to {}", shape_, first, last);
  return internal::view(*this, shape_.with(0, last - first), shape_.with(0, first).elements());
}

Shape Tensor::holding(const Shape& shape, std::size_t count) {
  require(shape.known() && shape.elements() == static_cast<std::int64_t>(count),
          "{} values do not fill a tensor of shape {}", count, shape);
  return shape;
}

std::size_t Tensor::count_as(DType dtype) const {
  require(dtype == dtype_, "the tensor holds {}, not {}; convert it with to() or to_vector()",
          dtype_, dtype);
  return size();
}

void Tensor::require_one_element() const {
  require(size() == 1, "item() needs a tensor of one element, not of shape {}", shape_);
}

void Tensor::unshare() {
  if (size() == 0 || internal::is_unique(*this)) return;
  Tensor copy = internal::uninitialized(dtype_, shape_);
  std::memcpy(copy.data_, data_, bytes().size());
  swap(copy);
}

void Tensor::release() noexcept { storage_->release(); }

std::string to_string(const Type& type) {
  return internal::message("{}{}{}", type.list_depth > 0 ? "list of " : "", type.dtype, type.shape);
}

}  // namespace freshet
