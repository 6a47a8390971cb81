// A pool of host memory.
#include "runtime/memory_pool.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "core/message.h"
#include "core/storage.h"

namespace freshet::internal {
namespace {

/// Changing shapes leave buffers of many sizes behind. Past this multiple of what has been in use
/// at once, which a step of fixed shapes stays well below, they are freed before more are made.
constexpr std::size_t kMostReserved = 4;
constexpr std::size_t kSlack = std::size_t{32} << 20U;

/// Sizes are rounded up to one of eight steps between powers of two, so near sizes share buffers.
std::size_t rounded(std::size_t bytes) {
  const std::size_t step = std::max(kAlignment, std::bit_floor(bytes) / 8);
  return (bytes + step - 1) / step * step;
}

}  // namespace

class MemoryPool::Buffer final : public Storage {
 public:
  Buffer(std::shared_ptr<Shelf> shelf, System system, std::size_t bytes)
      : Storage(bytes), shelf_(std::move(shelf)), block_(system.allocate(bytes), system.free) {}
  void* data() const { return block_.get(); }

 private:
  friend class Shelf;
  void dispose() noexcept override;

  std::shared_ptr<Shelf> shelf_;
  std::unique_ptr<void, void (*)(void*)> block_;
  Buffer* next_spare_ = nullptr;
  bool idle_ = false;  // not taken since the last trim
};

class MemoryPool::Shelf : public std::enable_shared_from_this<Shelf> {
 public:
  explicit Shelf(System system) : system_(system) {}

  Buffer* take(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    Buffer*& spare = spares_[bytes];
    Buffer* buffer = spare;
    if (buffer != nullptr) {
      spare = buffer->next_spare_;
      buffer->idle_ = false;
      buffer->retain();
    } else {
      buffer = create(bytes);
    }
    stats_.in_use += bytes;
    stats_.peak = std::max(stats_.peak, stats_.in_use);
    return buffer;
  }

  /// False if the pool is gone, and the buffer is not wanted.
  bool give_back(Buffer* buffer) noexcept {
    const std::scoped_lock lock(mutex_);
    stats_.in_use -= buffer->bytes();
    if (closed_) return false;
    buffer->next_spare_ = std::exchange(spares_.find(buffer->bytes())->second, buffer);
    return true;
  }

  void trim(bool close) {
    const std::scoped_lock lock(mutex_);
    closed_ = close;
    free_spares(close);
  }

  MemoryStats stats(bool reset_peak) {
    const std::scoped_lock lock(mutex_);
    if (reset_peak) stats_.peak = stats_.in_use;
    return stats_;
  }

 private:
  Buffer* create(std::size_t bytes) {
    most_wanted_ = std::max(most_wanted_, stats_.in_use + bytes);
    if (stats_.reserved > (kMostReserved * most_wanted_) + kSlack) free_spares(true);
    auto buffer = std::make_unique<Buffer>(shared_from_this(), system_, bytes);
    if (buffer->data() == nullptr) {
      free_spares(true);
      buffer = std::make_unique<Buffer>(shared_from_this(), system_, bytes);
    }
    require(buffer->data() != nullptr, "out of memory: {} bytes were asked for, with {} in use",
            bytes, stats_.in_use);
    stats_.reserved += bytes;
    ++stats_.system_allocations;
    return buffer.release();
  }

  void free_spares(bool all) {
    for (auto& [bytes, first] : spares_) {
      for (Buffer** link = &first; *link != nullptr;) {
        if (std::exchange((*link)->idle_, true) || all) {
          stats_.reserved -= bytes;
          delete std::exchange(*link, (*link)->next_spare_);
        } else {
          link = &(*link)->next_spare_;
        }
      }
    }
  }

  System system_;
  std::mutex mutex_;
  /// For each size, a stack linked through the buffers, so that giving one back cannot fail.
  std::map<std::size_t, Buffer*> spares_;
  MemoryStats stats_;
  std::size_t most_wanted_ = 0;
  bool closed_ = false;
};

void MemoryPool::Buffer::dispose() noexcept {
  if (!shelf_->give_back(this)) delete this;
}

MemoryPool::MemoryPool(System system) : shelf_(std::make_shared<Shelf>(system)) {}

MemoryPool::~MemoryPool() { shelf_->trim(true); }

Tensor MemoryPool::allocate(DType dtype, const Shape& shape) {
  const std::size_t bytes = byte_size(dtype, shape);
  if (bytes == 0) return TensorAccess::adopt(nullptr, nullptr, dtype, shape);
  Buffer* buffer = shelf_->take(rounded(bytes));
  return TensorAccess::adopt(buffer, buffer->data(), dtype, shape);
}

void MemoryPool::trim() { shelf_->trim(false); }

MemoryStats MemoryPool::stats(bool reset_peak) const { return shelf_->stats(reset_peak); }

}  // namespace freshet::internal
