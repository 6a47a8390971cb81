// Cuts buffers out of a few chunks, so that memory freed at one size serves any other.
//
// A step frees activations as it makes gradients, of other sizes. With buffers kept by size, the
// process would hold the sum of both.
#pragma once

#include <map>
#include <set>

#include "core/device/memory_pool.h"

namespace freshet::internal {

/// Its owner serializes all calls.
class Arena {
 public:
  Arena(MemoryPool::System system, std::size_t smallest_chunk)
      : system_(system), unit_(smallest_chunk) {}

  /// The best fit in the oldest chunk that has room, so that the newest is touched last; or null.
  std::byte* take(std::size_t bytes);
  /// With `for_good`, the memory goes on to the system.
  void give_back(std::byte* data, bool for_good = false) noexcept;
  /// Adds a chunk of `bytes` or more, and gives false if the system has none.
  bool grow(std::size_t bytes);
  /// Returns to the system what has been free since the last call, or with `all`, what is free.
  void trim(bool all) noexcept;
  std::size_t reserved() const { return reserved_; }

 private:
  /// By chunk, size and address.
  using Free = std::set<std::tuple<int, std::size_t, std::byte*>>;
  struct Block {
    std::size_t bytes;
    int chunk;
    /// The calls of `trim` since it was freed.
    int age = 0;
    /// Empty while it is free. Otherwise it keeps its entry here, so that freeing cannot fail.
    Free::node_type entry{};
  };
  using Blocks = std::map<std::byte*, Block>;

  void add_free(std::byte* data, std::size_t bytes, int chunk);
  bool share_a_chunk(Blocks::iterator block, Blocks::iterator next) const;
  /// Makes a free block and the next one block, if that is free too and in the same chunk.
  bool join_next(Blocks::iterator place) noexcept;
  /// Returns a free block to the system: all of it if it is a whole chunk, and else its pages.
  void release(Blocks::iterator place) noexcept;

  MemoryPool::System system_;
  std::size_t unit_;
  Blocks blocks_;
  Free free_;
  std::size_t reserved_ = 0;
  int chunks_ = 0;
};

}  // namespace freshet::internal
