// Where a run's tensors lie in its arena.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <set>

namespace freshet::internal::cuda {

/// Hands out ranges of an arena with no end. Starting from an empty one, the same calls give the
/// same offsets. So one run finds out how large the arena must be, and the next ones repeat it.
class Layout {
 public:
  std::size_t take(std::size_t bytes);
  /// The range rests for a while. A kernel that took it at once would have to wait for its last
  /// user, which may be in a branch that could run beside it.
  void give_back(std::size_t offset, std::size_t bytes);
  /// Ends all rests, since all later work comes after all earlier work anyway.
  void settle() { wake(0); }

  bool is_empty() const { return in_use_ == 0; }
  /// The furthest end of any range since the last call.
  std::size_t take_extent();

 private:
  void wake(std::size_t most_resting);
  void add_hole(std::size_t offset, std::size_t bytes);

  /// The holes below `end_`: their sizes by offset, and their sizes and offsets.
  std::map<std::size_t, std::size_t> holes_;
  std::set<std::pair<std::size_t, std::size_t>> by_size_;
  std::deque<std::pair<std::size_t, std::size_t>> resting_;
  std::size_t resting_bytes_ = 0;
  std::size_t in_use_ = 0;
  std::size_t end_ = 0;
  std::size_t extent_ = 0;
};

}  // namespace freshet::internal::cuda
