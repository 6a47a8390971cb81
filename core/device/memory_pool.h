// A pool of host memory.
//
// A buffer returns to the pool when its last tensor goes, so reuse follows the real order of
// execution, whatever runs side by side.
#pragma once

#include <freshet/device.h>
#include <freshet/tensor.h>

#include <memory>

namespace freshet::internal {

/// All of it is thread-safe. Its tensors may outlive it.
class MemoryPool {
 public:
  /// Where the memory comes from. `allocate` gives null if there is none.
  struct System {
    void* (*allocate)(std::size_t bytes);
    void (*free)(void* memory);
    /// Gives up the pages within a range and keeps its addresses. Without it, buffers do not share
    /// chunks.
    void (*discard)(void* memory, std::size_t bytes) = nullptr;
  };

  explicit MemoryPool(System system);
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  MemoryPool(MemoryPool&&) = delete;
  MemoryPool& operator=(MemoryPool&&) = delete;
  ~MemoryPool();

  Tensor allocate(DType dtype, const Shape& shape);
  /// Frees the buffers that have not been reused since the last call.
  void trim();
  MemoryStats stats(bool reset_peak = false) const;

 private:
  class Buffer;

  class Shelf;

  std::shared_ptr<Shelf> shelf_;
};

}  // namespace freshet::internal
