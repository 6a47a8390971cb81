// The CPU device and its memory pool.
//
// A buffer returns to the pool when its last tensor goes, so reuse follows the real order of
// execution, whatever runs side by side.
#include "runtime/cpu/device.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "core/message.h"
#include "core/storage.h"

namespace freshet::internal {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20U;

/// Changing shapes leave buffers of many sizes behind. Past this multiple of what has been in use
/// at once, which a step of fixed shapes stays well below, they are freed before more are made.
constexpr std::size_t kMostReserved = 4;
constexpr std::size_t kSlack = std::size_t{32} << 20U;

/// Sizes are rounded up to one of eight steps between powers of two, so near sizes share buffers.
std::size_t rounded(std::size_t bytes) {
  const std::size_t step = std::max(kAlignment, std::bit_floor(bytes) / 8);
  return (bytes + step - 1) / step * step;
}

void* system_allocate(std::size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, bytes >= kHugePage ? kHugePage : kAlignment, bytes) != 0) {
    return nullptr;
  }
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);  // a hint, which may be refused
#endif
  return memory;
}

class Pool;

class Buffer final : public Storage {
 public:
  Buffer(std::shared_ptr<Pool> pool, std::size_t bytes)
      : Storage(bytes), pool_(std::move(pool)), memory_(system_allocate(bytes), &std::free) {}
  void* data() const { return memory_.get(); }

 private:
  friend class Pool;
  void dispose() noexcept override;

  std::shared_ptr<Pool> pool_;
  std::unique_ptr<void, void (*)(void*)> memory_;
  Buffer* next_spare_ = nullptr;
  bool idle_ = false;  // not taken since the last trim
};

class Pool : public std::enable_shared_from_this<Pool> {
 public:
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

  /// False if the device is gone, and the buffer is not wanted.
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
    auto buffer = std::make_unique<Buffer>(shared_from_this(), bytes);
    if (buffer->data() == nullptr) {
      free_spares(true);
      buffer = std::make_unique<Buffer>(shared_from_this(), bytes);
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

  std::mutex mutex_;
  /// For each size, a stack linked through the buffers, so that giving one back cannot fail.
  std::map<std::size_t, Buffer*> spares_;
  MemoryStats stats_;
  std::size_t most_wanted_ = 0;
  bool closed_ = false;
};

void Buffer::dispose() noexcept {
  if (!pool_->give_back(this)) delete this;
}

class CpuDevice final : public Device {
 public:
  CpuDevice() = default;
  CpuDevice(const CpuDevice&) = delete;
  CpuDevice& operator=(const CpuDevice&) = delete;
  CpuDevice(CpuDevice&&) = delete;
  CpuDevice& operator=(CpuDevice&&) = delete;
  ~CpuDevice() override { pool_->trim(true); }

  Kernel prepare(const Primitive& primitive, const Signature& signature) const override {
    return primitive.cpu(signature);
  }
  Tensor allocate(DType dtype, const Shape& shape) override {
    const std::size_t bytes = byte_size(dtype, shape);
    if (bytes == 0) return TensorAccess::adopt(nullptr, nullptr, dtype, shape);
    Buffer* buffer = pool_->take(rounded(bytes));
    return TensorAccess::adopt(buffer, buffer->data(), dtype, shape);
  }
  void trim() override { pool_->trim(false); }
  MemoryStats memory() const override { return pool_->stats(false); }
  void reset_peak_memory() override { pool_->stats(true); }

 private:
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>();
};

}  // namespace

std::unique_ptr<Device> make_cpu_device() { return std::make_unique<CpuDevice>(); }

}  // namespace freshet::internal
