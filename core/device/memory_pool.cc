// A pool of host memory.
#include "core/device/memory_pool.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "core/device/arena.h"
#include "core/device/sanitizers.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"

namespace freshet::internal {
namespace {

/// Changing shapes leave buffers of many sizes behind. Past this multiple of what has been in use
/// at once, which a step of fixed shapes stays well below, they are freed before more are made.
constexpr std::size_t kMostReserved = 4;
constexpr std::size_t kSlack = std::size_t{32} << 20U;

constexpr std::size_t kLarge = 256 << 10;

/// Sizes are rounded up to one of eight steps between powers of two, so near sizes share buffers.
std::size_t rounded(std::size_t bytes) {
  const std::size_t step = std::max(kAlignment, std::bit_floor(bytes) / 8);
  return (bytes + step - 1) / step * step;
}

}  // namespace

class MemoryPool::Buffer final : public Storage {
 public:
  Buffer(std::shared_ptr<Shelf> shelf, std::size_t bytes)
      : Storage(bytes), shelf_(std::move(shelf)) {}
  void* data() const { return data_; }

 private:
  friend class Shelf;
  void dispose() noexcept override;

  std::shared_ptr<Shelf> shelf_;
  std::byte* data_ = nullptr;
  Buffer* next_spare_ = nullptr;
  bool idle_ = false;  // not taken since the last trim
};

/// Small buffers are kept by size, which is fast, in an arena of their own, which they cannot
/// fragment for the large ones.
class MemoryPool::Shelf : public std::enable_shared_from_this<Shelf> {
 public:
  explicit Shelf(System system)
      : small_(system, kLarge),
        large_(system, 16 * kLarge),
        has_large_(system.discard != nullptr) {}

  Buffer* take(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    Buffer* buffer = nullptr;
    if (is_large(bytes)) {
      buffer = create(large_, (bytes + kAlignment - 1) / kAlignment * kAlignment);
    } else if (Buffer*& spare = spares_[rounded(bytes)]; spare != nullptr) {
      buffer = std::exchange(spare, spare->next_spare_);
      buffer->idle_ = false;
      buffer->retain();
    } else {
      buffer = create(small_, rounded(bytes));
    }
    stats_.in_use += buffer->bytes();
    stats_.peak = std::max(stats_.peak, stats_.in_use);
    most_in_use_ = std::max(most_in_use_, stats_.in_use);
    mark_usable(buffer->data_, bytes);
    return buffer;
  }

  /// Gives whether the buffer is kept; if not, its memory has been taken back.
  bool give_back(Buffer* buffer) noexcept {
    const std::scoped_lock lock(mutex_);
    stats_.in_use -= buffer->bytes();
    mark_unusable(buffer->data_, buffer->bytes());
    if (!closed_ && !is_large(buffer->bytes())) {
      buffer->next_spare_ = std::exchange(spares_.find(buffer->bytes())->second, buffer);
      return true;
    }
    Arena& arena = is_large(buffer->bytes()) ? large_ : small_;
    arena.give_back(buffer->data_, closed_);
    return false;
  }

  void trim(bool close) {
    const std::scoped_lock lock(mutex_);
    closed_ = close;
    free_spares(close);
  }

  MemoryStats stats(bool reset_peak) {
    const std::scoped_lock lock(mutex_);
    if (reset_peak) stats_.peak = stats_.in_use;
    stats_.reserved = reserved();
    return stats_;
  }

 private:
  bool is_large(std::size_t bytes) const { return bytes > kLarge && has_large_; }
  std::size_t reserved() const { return small_.reserved() + large_.reserved(); }

  Buffer* create(Arena& arena, std::size_t bytes) {
    auto buffer = std::make_unique<Buffer>(shared_from_this(), bytes);
    buffer->data_ = arena.take(bytes);
    const std::size_t wanted = std::max(most_in_use_, stats_.in_use + bytes);
    if (buffer->data_ == nullptr && small_.reserved() > (2 * wanted) + (kSlack / 4)) {
      recall_spares(true);
      buffer->data_ = arena.take(bytes);
    }
    if (buffer->data_ != nullptr) return buffer.release();
    if (reserved() > (kMostReserved * wanted) + kSlack) free_spares(true);
    if (!arena.grow(bytes)) {
      free_spares(true);
      require(arena.grow(bytes), "out of memory: {} bytes were asked for, with {} in use", bytes,
              stats_.in_use);
    }
    ++stats_.system_allocations;
    buffer->data_ = arena.take(bytes);
    return buffer.release();
  }

  /// Hands spare buffers back to their arena, where they can serve other sizes.
  void recall_spares(bool all) {
    for (auto& [bytes, first] : spares_) {
      for (Buffer** link = &first; *link != nullptr;) {
        if (std::exchange((*link)->idle_, true) || all) {
          small_.give_back((*link)->data_);
          delete std::exchange(*link, (*link)->next_spare_);
        } else {
          link = &(*link)->next_spare_;
        }
      }
    }
  }

  void free_spares(bool all) {
    recall_spares(all);
    small_.trim(all || !has_large_);
    large_.trim(all);
  }

  std::mutex mutex_;
  Arena small_;
  Arena large_;
  bool has_large_;
  /// For each size, a stack linked through the buffers, so that giving one back cannot fail.
  std::map<std::size_t, Buffer*> spares_;
  MemoryStats stats_;
  std::size_t most_in_use_ = 0;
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
  Buffer* buffer = shelf_->take(bytes);
  return TensorAccess::adopt(buffer, buffer->data(), dtype, shape);
}

void MemoryPool::trim() { shelf_->trim(false); }

MemoryStats MemoryPool::stats(bool reset_peak) const { return shelf_->stats(reset_peak); }

}  // namespace freshet::internal
