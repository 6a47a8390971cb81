// The launches that a run has held back.
#include "core/device/cuda/tape.h"

#include <algorithm>

#include "core/ir/ir.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"

namespace freshet::internal::cuda {
namespace {

/// Which entries have used each range of addresses. Reuse of the arena is a hazard like any other.
class Hazards {
 public:
  /// Adds those that `entry` must wait for to `earlier`.
  void note(int entry, const Tape::Access& access, std::vector<int>& earlier) {
    const auto last = cut_at(access.end);
    const auto first = cut_at(access.begin);
    for (auto range = first; range != last; ++range) {
      Users& users = range->second;
      earlier.push_back(users.writer);
      if (access.writes) earlier.insert(earlier.end(), users.readers.begin(), users.readers.end());
      users.readers.push_back(entry);
    }
    if (!access.writes) return;
    first->second = {entry};
    ranges_.erase(std::next(first), last);
  }

 private:
  struct Users {
    int writer = -1;
    std::vector<int> readers{};
  };
  using Ranges = std::map<std::uintptr_t, Users>;

  Ranges::iterator cut_at(std::uintptr_t address) {
    const auto around = std::prev(ranges_.upper_bound(address));
    return ranges_.try_emplace(address, around->second).first;
  }

  /// Each ends where the next begins.
  Ranges ranges_{{0, {}}};
};

}  // namespace

void Tape::use(const Tensor& tensor, bool writes) {
  const bool is_here = memory_of(tensor) != nullptr;
  const auto begin = is_here ? reinterpret_cast<std::uintptr_t>(raw<void>(tensor)) : 0;
  key.insert(key.end(), {begin, static_cast<std::uint64_t>(tensor.shape().rank())});
  key.insert(key.end(), tensor.shape().begin(), tensor.shape().end());
  if (is_here && tensor.size() > 0)
    accesses.push_back({begin, begin + tensor.bytes().size(), writes});
}

void Tape::close(const Node* node, bool forks, std::uint64_t kernel) {
  const Entry last = before(entries.size());
  if (launches.size() == last.launches) {
    accesses.resize(last.accesses);
    key.resize(last.key);
    return;
  }
  key.insert(key.end(), {kernel, reinterpret_cast<std::uintptr_t>(node), launches.size()});
  entries.push_back({node, forks, accesses.size(), launches.size(), key.size()});
}

void Tape::launch(std::size_t entry, CUstream_st* stream) const try {
  for (std::size_t i = before(entry).launches; i < entries[entry].launches; ++i)
    launches[i](stream);
} catch (const Error& error) {
  fail("{}: {}", describe(*entries[entry].node), error.what());
}

std::vector<std::vector<int>> Tape::dependencies() const {
  std::vector<std::vector<int>> all(entries.size());
  Hazards hazards;
  int last_source = -1;
  for (int entry = 0; entry < std::ssize(entries); ++entry) {
    std::vector<int>& earlier = all[entry];
    for (std::size_t i = before(entry).accesses; i < entries[entry].accesses; ++i)
      hazards.note(entry, accesses[i], earlier);
    std::erase_if(earlier, [&](int other) { return other < 0 || other == entry; });
    std::ranges::sort(earlier);
    earlier.erase(std::ranges::unique(earlier).begin(), earlier.end());
    // Small kernels that wait for nothing, such as the weights' casts, are not worth a branch each.
    if (!earlier.empty() || entries[entry].forks) continue;
    if (last_source >= 0) earlier.push_back(last_source);
    last_source = entry;
  }
  return all;
}

void Tape::clear() {
  entries.clear();
  accesses.clear();
  launches.clear();
  key.clear();
}

}  // namespace freshet::internal::cuda
