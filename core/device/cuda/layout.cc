// Where a run's tensors lie in its arena: each takes the smallest hole that it fits.
#include "core/device/cuda/layout.h"

#include <algorithm>
#include <utility>

namespace freshet::internal::cuda {
namespace {

/// What CUDA's own allocations have, and cuBLAS wants of a workspace.
constexpr std::size_t kAligned = 256;
/// At most one part in this many of the memory in use is resting.
constexpr std::size_t kRestingShare = 32;

std::size_t padded(std::size_t bytes) { return (bytes + kAligned - 1) / kAligned * kAligned; }

}  // namespace

std::size_t Layout::take(std::size_t bytes) {
  bytes = padded(bytes);
  std::size_t offset = end_;
  if (const auto best = by_size_.lower_bound({bytes, 0}); best != by_size_.end()) {
    const std::size_t rest = best->first - bytes;
    offset = best->second;
    holes_.erase(offset);
    by_size_.erase(best);
    if (rest > 0) add_hole(offset + bytes, rest);
  } else {
    extent_ = std::max(extent_, end_ += bytes);
  }
  in_use_ += bytes;
  return offset;
}

void Layout::give_back(std::size_t offset, std::size_t bytes) {
  bytes = padded(bytes);
  in_use_ -= bytes;
  if (bytes > in_use_ / kRestingShare) {
    add_hole(offset, bytes);
  } else {
    resting_.emplace_back(offset, bytes);
    resting_bytes_ += bytes;
  }
  wake(in_use_ / kRestingShare);
}

std::size_t Layout::take_extent() { return std::exchange(extent_, end_); }

void Layout::wake(std::size_t most_resting) {
  while (resting_bytes_ > most_resting) {
    const auto [offset, bytes] = resting_.front();
    resting_.pop_front();
    resting_bytes_ -= bytes;
    add_hole(offset, bytes);
  }
}

void Layout::add_hole(std::size_t offset, std::size_t bytes) {
  const auto absorb = [&](auto hole) {
    offset = std::min(offset, hole->first);
    bytes += hole->second;
    by_size_.erase({hole->second, hole->first});
    holes_.erase(hole);
  };
  if (const auto next = holes_.find(offset + bytes); next != holes_.end()) absorb(next);
  if (auto last = holes_.lower_bound(offset); last != holes_.begin()) {
    --last;
    if (last->first + last->second == offset) absorb(last);
  }
  if (offset + bytes == end_) {
    end_ = offset;
    return;
  }
  holes_.emplace(offset, bytes);
  by_size_.emplace(bytes, offset);
}

}  // namespace freshet::internal::cuda
