// Moving tensors between the host and GPUs, and the errors that GPU kernels send back.
#include "core/device/transfers.h"

#include <algorithm>

#include "core/ir/ir.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"

namespace freshet::internal {

Tensor copy_to(Accelerator* memory, const Tensor& tensor, bool is_brief) {
  return map_list(tensor, [=](const Tensor& item) {
    if (memory_of(item) == memory) return item;
    if (item.bytes().empty())
      return TensorAccess::adopt(nullptr, nullptr, item.dtype(), item.shape());
    return memory != nullptr ? memory->copy_in(item, is_brief) : memory_of(item)->copy_out(item);
  });
}

bool has_arrived(const Tensor& copy) {
  if (const std::vector<Tensor>* items = list_items(copy))
    return std::ranges::all_of(*items, has_arrived);
  Storage* storage = TensorAccess::storage(copy);
  return storage == nullptr || storage->has_arrived();
}

Tensor landed(const Tensor& copy, Device& host) {
  return map_list(copy, [&](const Tensor& item) {
    Tensor plain = host.allocate(item.dtype(), item.shape());
    std::ranges::copy(item.bytes(), raw<std::byte>(plain));
    return plain;
  });
}

Tensor Faults::note_for(const void* stream, const std::function<Tensor()>& make) {
  std::unique_lock lock(open_mutex_);
  if (const auto known = open_.find(stream); known != open_.end()) return known->second;
  lock.unlock();
  const Tensor note = make();
  lock.lock();
  return open_[stream] = note;
}

void Faults::collect() {
  const std::scoped_lock collecting(collected_mutex_);
  std::unique_lock lock(open_mutex_);
  const std::map<const void*, Tensor> notes = std::exchange(open_, {});
  lock.unlock();
  for (const auto& [stream, note] : notes) collected_.push_back(copy_to(nullptr, note));
}

bool Faults::check() {
  const std::scoped_lock lock(collected_mutex_);
  for (auto note = collected_.begin(); note != collected_.end(); note = collected_.erase(note)) {
    if (!has_arrived(*note)) return false;
    const auto& [raised, node, pattern, numbers] = *raw<Fault>(*note);
    if (raised != 0)
      fail("{}: {}", describe(*node), message(pattern, numbers[0], numbers[1], numbers[2]));
  }
  return true;
}

}  // namespace freshet::internal
