// The threads of one run.
#include "runtime/cpu/thread_pool.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_group.h>

#include <algorithm>
#include <mutex>
#include <optional>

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

}  // namespace

struct ThreadPool::Arena {
  explicit Arena(int threads) : allowance(allow_threads(threads)), arena(threads) {}

  std::shared_ptr<void> allowance;
  tbb::task_arena arena;
  tbb::task_group group;
};

ThreadPool::ThreadPool(int threads) : threads_(threads), arena_(std::make_unique<Arena>(threads)) {}

ThreadPool::~ThreadPool() {
  if (arena_->arena.is_active()) run_and_wait([] {});
}

void ThreadPool::spawn(std::function<void()> task) {
  arena_->arena.execute([&] { arena_->group.run(std::move(task)); });
}

void ThreadPool::run_and_wait(const std::function<void()>& task) {
  arena_->arena.execute([&] { arena_->group.run_and_wait(task); });
}

void ThreadPool::parallel_for(std::int64_t count, std::int64_t grain,
                              const std::function<void(std::int64_t, std::int64_t)>& body) {
  // A few pieces per thread let one that comes late from another node still help.
  const std::int64_t pieces =
      std::min(count / std::max<std::int64_t>(grain, 1), std::int64_t{4} * threads_);
  if (threads_ == 1 || pieces <= 1) {
    body(0, count);
    return;
  }
  const auto start = [&](std::int64_t piece) {
    return (count / pieces * piece) + std::min(piece, count % pieces);
  };
  arena_->arena.execute([&] {
    tbb::parallel_for(
        std::int64_t{0}, pieces, [&](std::int64_t piece) { body(start(piece), start(piece + 1)); },
        tbb::simple_partitioner());
  });
}

}  // namespace freshet::internal
