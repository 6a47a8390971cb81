// The launches that a run has held back, with all that they depend on.
#pragma once

#include <vector>

#include "core/device/cuda/current.h"

namespace freshet::internal::cuda {

struct Tape {
  struct Access {
    std::uintptr_t begin;
    std::uintptr_t end;
    bool writes;
  };
  /// One kernel. Its shares of the lists below end here, and begin where the one before it ends.
  struct Entry {
    const Node* node = nullptr;
    bool forks = false;
    std::size_t accesses = 0;
    std::size_t launches = 0;
    std::size_t key = 0;
  };

  /// These two concern the entry that is closed next.
  void use(const Tensor& tensor, bool writes);
  /// It is left out if it launches nothing, as a reshape does.
  void close(const Node* node, bool forks, std::uint64_t kernel);

  Entry before(std::size_t entry) const { return entry > 0 ? entries[entry - 1] : Entry(); }
  /// Its errors name its node.
  void launch(std::size_t entry, CUstream_st* stream) const;
  /// For each entry, the earlier ones that it must wait for.
  std::vector<std::vector<int>> dependencies() const;
  void clear();

  std::vector<Entry> entries;
  std::vector<Access> accesses;
  std::vector<Launch> launches;
  /// The kernels, and their tensors' addresses and shapes. Tapes with one key launch the same.
  std::vector<std::uint64_t> key;
};

}  // namespace freshet::internal::cuda
