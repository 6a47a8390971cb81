// The threads of one run.
//
// TBB's library is not built for ThreadSanitizer, so its templates, which this file alone has, are
// not instrumented either. Each hand-off between threads is annotated instead.
#include "core/device/cpu/thread_pool.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_group.h>

#include <algorithm>
#include <array>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "core/device/sanitizers.h"

namespace freshet::internal {

int hardware_threads() { return tbb::info::default_concurrency(); }

namespace {

/// TBB starts no more threads than there are cores unless it is told to, and of several such
/// limits it obeys the lowest. So all the pools that want more share one, for the most wanted.
std::shared_ptr<void> allow_threads(int threads) {
  using Limit = std::optional<tbb::global_control>;
  static std::mutex mutex;
  static std::weak_ptr<Limit> current;
  static int allowed = 0;
  if (threads <= hardware_threads()) return nullptr;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Limit> limit = current.lock();
  if (limit == nullptr) current = limit = std::make_shared<Limit>();
  if (!limit->has_value() || threads > allowed) {
    limit->emplace(tbb::global_control::max_allowed_parallelism, allowed = threads);
  }
  return limit;
}

/// Tells ThreadSanitizer that what it runs, on any thread, lies within its own life.
class HandOff {  // NOLINT(cppcoreguidelines-special-member-functions)
 public:
  HandOff() { hand_over(&start_); }
  ~HandOff() { take_over(&end_); }

  template <class F>
  void run(const F& work) const {
    take_over(&start_);
    const std::unique_ptr<char, void (*)(void*)> even_if_it_throws(&end_, hand_over);
    work();
  }

 private:
  mutable char start_ = 0;
  mutable char end_ = 0;
};

/// An arena for one user at a time. TBB frees one only when a worker next comes by, so a program
/// that made one for each session would grow. They are kept for good instead.
std::shared_ptr<tbb::task_arena> lease_arena(int threads) {
  struct Shelf {
    std::mutex mutex;
    std::map<int, std::list<tbb::task_arena>> idle;
    std::list<tbb::task_arena> leased;
  };
  static auto* const shelf = new Shelf;  // it must outlast every static session
  std::unique_lock lock(shelf->mutex);
  std::list<tbb::task_arena>& idle = shelf->idle[threads];
  if (idle.empty()) idle.emplace_back(threads);
  const auto arena = idle.begin();
  shelf->leased.splice(shelf->leased.begin(), idle, arena);
  lock.unlock();
  return {&*arena, [&idle, arena](tbb::task_arena*) {
            const std::scoped_lock returning(shelf->mutex);
            idle.splice(idle.begin(), shelf->leased, arena);
          }};
}

}  // namespace

struct ThreadPool::Arena {
  explicit Arena(int threads) : allowance(allow_threads(threads)), lease(lease_arena(threads)) {}

  std::shared_ptr<void> allowance;
  std::shared_ptr<tbb::task_arena> lease;
  tbb::task_arena& arena = *lease;
  tbb::task_group group;
};

ThreadPool::ThreadPool(int threads) : threads_(threads), arena_(std::make_unique<Arena>(threads)) {}

ThreadPool::~ThreadPool() {
  if (arena_->arena.is_active()) run_and_wait([] {});
}

void ThreadPool::spawn(std::function<void()> task) {
  auto owned = std::make_unique<std::function<void()>>(std::move(task));
  hand_over(owned.get());
  arena_->arena.execute([&] {
    arena_->group.run([this, raw = owned.get()] {
      take_over(raw);
      (*std::unique_ptr<std::function<void()>>(raw))();
      hand_over(&arena_->group);
    });
  });
  std::ignore = owned.release();
}

void ThreadPool::run_and_wait(const std::function<void()>& task) {
  const HandOff hand_off;
  arena_->arena.execute([&] { arena_->group.run_and_wait([&] { hand_off.run(task); }); });
  take_over(&arena_->group);
}

void ThreadPool::parallel_for(std::int64_t count, std::int64_t grain,
                              const std::function<void(std::int64_t, std::int64_t)>& body) {
  // A few pieces per thread let one that comes late from another node still help.
  constexpr std::int64_t kPiecesPerThread = 4;
  const std::int64_t pieces = std::min(count / std::max<std::int64_t>(grain, 1),
                                       kPiecesPerThread * std::min(threads_, kMaxThreads));
  if (threads_ == 1 || pieces <= 1) {
    body(0, count);
    return;
  }
  const auto start = [&](std::int64_t piece) {
    return (count / pieces * piece) + std::min(piece, count % pieces);
  };
  enum class State : std::uint8_t { waiting, begun, done };
  std::array<State, kPiecesPerThread * kMaxThreads> all;
  const std::span states = std::span(all).first(pieces);
  std::ranges::fill(states, State::waiting);
  const HandOff hand_off;
  const auto run_piece = [&](std::int64_t piece) {
    states[piece] = State::begun;
    hand_off.run([&] { body(start(piece), start(piece + 1)); });
    states[piece] = State::done;
  };
  try {
    arena_->arena.execute(
        [&] { tbb::parallel_for(std::int64_t{0}, pieces, run_piece, tbb::simple_partitioner()); });
  } catch (...) {
    if (std::ranges::count(states, State::begun) > 0) throw;
    // TBB itself lacks memory or threads. A variable's update must not stop half done for that.
    for (std::int64_t piece = 0; piece < pieces; ++piece) {
      if (states[piece] == State::waiting) run_piece(piece);
    }
  }
}

}  // namespace freshet::internal
