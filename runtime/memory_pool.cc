// A pool of host memory.
#include "runtime/memory_pool.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "core/message.h"
#include "core/storage.h"
#include "runtime/arena.h"

namespace freshet::internal {
namespace {

/// Changing shapes leave buffers of many sizes behind. Past this multiple of what has been in use
/// at once, which a step of fixed shapes stays well below, they are freed before more are made.
constexpr std::size_t kMostReserved = 4;
constexpr std::size_t kSlack = std::size_t{32} << 20U;

constexpr const char* kOutOfMemory = "out of memory: {} bytes were asked for, with {} in use";
/// From this size on, buffers come from the arena. Smaller ones are kept by size, which is faster.
constexpr std::size_t kLarge = 256 << 10;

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

class MemoryPool::Slice final : public Storage {
 public:
  Slice(std::shared_ptr<Shelf> shelf, std::size_t bytes);
  void* data() const { return data_; }

 private:
  void dispose() noexcept override;

  std::shared_ptr<Shelf> shelf_;
  std::byte* data_;
};

class MemoryPool::Shelf : public std::enable_shared_from_this<Shelf> {
 public:
  explicit Shelf(System system) : system_(system), arena_(system) {}

  bool is_large(std::size_t bytes) const { return bytes >= kLarge && system_.discard != nullptr; }

  std::byte* take_large(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    std::byte* data = arena_.take(bytes);
    if (data == nullptr) {
      before_growing(bytes);
      if (!arena_.grow(bytes)) {
        free_spares(true);
        require(arena_.grow(bytes), kOutOfMemory, bytes, stats_.in_use);
      }
      ++stats_.system_allocations;
      data = arena_.take(bytes);
    }
    count(bytes);
    return data;
  }

  void give_back_large(std::byte* data, std::size_t bytes) noexcept {
    const std::scoped_lock lock(mutex_);
    stats_.in_use -= bytes;
    arena_.give_back(data);
    if (closed_) arena_.trim(true);
  }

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
    count(bytes);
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
    MemoryStats stats = stats_;
    stats.reserved += arena_.reserved();
    return stats;
  }

 private:
  void count(std::size_t bytes) {
    stats_.in_use += bytes;
    stats_.peak = std::max(stats_.peak, stats_.in_use);
  }

  void before_growing(std::size_t bytes) {
    most_wanted_ = std::max(most_wanted_, stats_.in_use + bytes);
    if (stats_.reserved + arena_.reserved() > (kMostReserved * most_wanted_) + kSlack)
      free_spares(true);
  }

  Buffer* create(std::size_t bytes) {
    before_growing(bytes);
    auto buffer = std::make_unique<Buffer>(shared_from_this(), system_, bytes);
    if (buffer->data() == nullptr) {
      free_spares(true);
      buffer = std::make_unique<Buffer>(shared_from_this(), system_, bytes);
    }
    require(buffer->data() != nullptr, kOutOfMemory, bytes, stats_.in_use);
    stats_.reserved += bytes;
    ++stats_.system_allocations;
    return buffer.release();
  }

  void free_spares(bool all) {
    arena_.trim(all);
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
  Arena arena_;
  /// For each size, a stack linked through the buffers, so that giving one back cannot fail.
  std::map<std::size_t, Buffer*> spares_;
  MemoryStats stats_;
  std::size_t most_wanted_ = 0;
  bool closed_ = false;
};

void MemoryPool::Buffer::dispose() noexcept {
  if (!shelf_->give_back(this)) delete this;
}

MemoryPool::Slice::Slice(std::shared_ptr<Shelf> shelf, std::size_t bytes)
    : Storage(bytes), shelf_(std::move(shelf)), data_(shelf_->take_large(bytes)) {}

void MemoryPool::Slice::dispose() noexcept {
  shelf_->give_back_large(data_, bytes());
  delete this;
}

MemoryPool::MemoryPool(System system) : shelf_(std::make_shared<Shelf>(system)) {}

MemoryPool::~MemoryPool() { shelf_->trim(true); }

Tensor MemoryPool::allocate(DType dtype, const Shape& shape) {
  const std::size_t bytes = byte_size(dtype, shape);
  if (bytes == 0) return TensorAccess::adopt(nullptr, nullptr, dtype, shape);
  if (shelf_->is_large(bytes)) {
    auto* slice =
        std::make_unique<Slice>(shelf_, (bytes + kAlignment - 1) / kAlignment * kAlignment)
            .release();
    return TensorAccess::adopt(slice, slice->data(), dtype, shape);
  }
  Buffer* buffer = shelf_->take(rounded(bytes));
  return TensorAccess::adopt(buffer, buffer->data(), dtype, shape);
}

void MemoryPool::trim() { shelf_->trim(false); }

MemoryStats MemoryPool::stats(bool reset_peak) const { return shelf_->stats(reset_peak); }

}  // namespace freshet::internal
