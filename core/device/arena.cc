// Finding free blocks, and joining them with their free neighbours.
#include "core/device/arena.h"

#include <algorithm>
#include <utility>

#include "core/device/sanitizers.h"

namespace freshet::internal {
namespace {

/// A chunk adds half of what there is, up to this. Pages that are never touched cost nothing, and
/// the room to spare absorbs the small differences between one run's order and the next's.
constexpr std::size_t kLargestChunk = std::size_t{256} << 20U;

}  // namespace

void Arena::add_free(std::byte* data, std::size_t bytes, int chunk) {
  Free entry{{chunk, bytes, data}};
  blocks_.emplace(data, Block{bytes, chunk});
  free_.merge(entry);
}

bool Arena::share_a_chunk(Blocks::iterator block, Blocks::iterator next) const {
  return next != blocks_.end() && next->second.chunk == block->second.chunk;
}

std::byte* Arena::take(std::size_t bytes) {
  auto best = free_.begin();
  while (best != free_.end() && std::get<std::size_t>(*best) < bytes)
    best = free_.lower_bound({std::get<int>(*best), bytes, nullptr});
  if (best == free_.end()) return nullptr;
  const auto [chunk, size, data] = *best;
  if (size > bytes) add_free(data + bytes, size - bytes, chunk);
  Block& block = blocks_.at(data);
  block.bytes = bytes;
  block.entry = free_.extract(best);
  return data;
}

void Arena::give_back(std::byte* data, bool for_good) noexcept {
  auto place = blocks_.find(data);
  Block& block = place->second;
  block.age = 0;
  block.entry.value() = {block.chunk, block.bytes, data};
  free_.insert(std::exchange(block.entry, {}));
  join_next(place);
  if (place != blocks_.begin()) {
    const auto before = std::prev(place);
    if (join_next(before)) place = before;
  }
  if (for_good) release(place);
}

bool Arena::join_next(Blocks::iterator place) noexcept {
  const auto next = std::next(place);
  Block& block = place->second;
  if (!share_a_chunk(place, next) || block.entry || next->second.entry) return false;
  free_.erase({block.chunk, next->second.bytes, next->first});
  Free::node_type entry = free_.extract({block.chunk, block.bytes, place->first});
  std::get<std::size_t>(entry.value()) = block.bytes += next->second.bytes;
  free_.insert(std::move(entry));
  block.age = 0;
  blocks_.erase(next);
  return true;
}

bool Arena::grow(std::size_t bytes) {
  const std::size_t generous = system_.discard != nullptr
                                   ? std::clamp(reserved_ / 2 / unit_ * unit_, unit_, kLargestChunk)
                                   : 0;
  for (const std::size_t size : {std::max(bytes, generous), bytes}) {
    std::unique_ptr<void, void (*)(void*)> chunk(system_.allocate(size), system_.free);
    if (chunk == nullptr) continue;
    add_free(static_cast<std::byte*>(chunk.get()), size, chunks_++);
    mark_unusable(chunk.get(), size);
    reserved_ += size;
    return chunk.release() != nullptr;
  }
  return false;
}

void Arena::release(Blocks::iterator place) noexcept {
  const auto& [data, block] = *place;
  if (!share_a_chunk(place, std::next(place)) &&
      (place == blocks_.begin() || !share_a_chunk(std::prev(place), place))) {
    reserved_ -= block.bytes;
    free_.erase({block.chunk, block.bytes, data});
    mark_usable(data, block.bytes);
    system_.free(data);
    blocks_.erase(place);
  } else if (system_.discard != nullptr) {
    system_.discard(data, block.bytes);
  }
}

void Arena::trim(bool all) noexcept {
  for (auto next = blocks_.begin(); next != blocks_.end();) {
    const auto place = next++;
    Block& block = place->second;
    if (!block.entry && block.age < 2 && (block.age = all ? 2 : block.age + 1) == 2) release(place);
  }
}

}  // namespace freshet::internal
