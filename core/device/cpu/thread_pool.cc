// The threads of one run.
//
// A small kernel takes about as long as TBB needs to hand a task over. So a thread that has helped
// with one loop lingers for the next, and takes the same part of it, whose operands are then in its
// cache.
//
// TBB's library is not built for ThreadSanitizer, so its templates, which this file alone has, are
// not instrumented either. Each hand-off between threads is annotated instead.
#include "core/device/cpu/thread_pool.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_group.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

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

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// A few pieces per thread let one that comes late from another node still help.
constexpr int kPiecesPerThread = 4;
constexpr std::size_t kCacheLine = 64;

/// A parallel loop under way. Whoever takes a piece may use the rest, since the owner waits for
/// that. A cache line may take a quarter of a microsecond to go to another core, so few are shared.
class alignas(kCacheLine) Loop {
 public:
  using Body = std::function<void(std::int64_t, std::int64_t)>;

  void make_room(int threads) { shares_ = std::vector<Share>(threads); }
  bool acquire() { return !is_used_.exchange(true, std::memory_order_acquire); }

  void open(const Body& body, const HandOff& hand_off, std::int64_t count, std::uint32_t pieces) {
    const auto threads = static_cast<std::uint32_t>(shares_.size());
    unfinished_.store(pieces, std::memory_order_relaxed);
    for (std::uint32_t i = threads; i-- > 0;) {
      Share& share = shares_[i];
      std::tie(share.body, share.hand_off, share.count, share.pieces) =
          std::tuple(&body, &hand_off, count, pieces);
      share.left.store({static_cast<std::uint16_t>(pieces * i / threads),
                        static_cast<std::uint16_t>(pieces * (i + 1) / threads)},
                       std::memory_order_release);
    }
  }

  /// Runs that thread's share from the front, and then what is left of the others' from the back.
  /// Gives whether there was any.
  bool help(std::size_t thread) {
    std::uint32_t done = 0;
    for (std::size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(thread + i) % shares_.size()];
      for (Range left = share.left.load(std::memory_order_relaxed); left.first < left.last;) {
        Range rest = left;
        const std::int64_t piece = i == 0 ? rest.first++ : --rest.last;
        if (!share.left.compare_exchange_weak(left, rest, std::memory_order_acquire,
                                              std::memory_order_relaxed))
          continue;
        run(share, piece);
        left = rest;
        ++done;
      }
    }
    if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
    return done > 0;
  }

  bool is_done() const { return unfinished_.load(std::memory_order_acquire) == 0; }

  /// Gives the first error.
  std::exception_ptr release() {
    std::exception_ptr error;
    if (has_failed_.load(std::memory_order_relaxed)) {
      error = std::exchange(error_, nullptr);
      has_failed_.store(false, std::memory_order_relaxed);
    }
    is_used_.store(false, std::memory_order_release);
    return error;
  }

 private:
  struct alignas(4) Range {
    std::uint16_t first;
    std::uint16_t last;
  };
  struct alignas(kCacheLine) Share {
    std::atomic<Range> left{};
    const Body* body = nullptr;
    const HandOff* hand_off = nullptr;
    std::int64_t count = 0;
    std::int64_t pieces = 0;
  };

  void run(const Share& share, std::int64_t piece) {
    const auto start = [&](std::int64_t i) {
      return (share.count / share.pieces * i) + std::min(i, share.count % share.pieces);
    };
    try {
      if (!has_failed_.load(std::memory_order_relaxed))
        share.hand_off->run([&] { (*share.body)(start(piece), start(piece + 1)); });
    } catch (...) {
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  std::vector<Share> shares_;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
  alignas(kCacheLine) std::atomic<std::uint32_t> unfinished_ = 0;
  std::atomic<bool> is_used_ = false;
};

}  // namespace

struct ThreadPool::Arena {
  explicit Arena(int count)
      : threads(count),
        allowance(allow_threads(count)),
        lease(lease_arena(count)),
        loops(count > 1 ? std::min(count, kMostLoops) : 0) {
    for (Loop& loop : loops) loop.make_room(threads);
  }

  int own_thread() const {
    return std::clamp(tbb::this_task_arena::current_thread_index(), 0, threads - 1);
  }

  bool help(int thread) {
    return std::ranges::any_of(loops, [&](Loop& loop) { return loop.help(thread); });
  }

  /// Helps with loops, until a task wants a thread or none has come for a while. The caller has
  /// counted itself.
  void linger() {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::microseconds kPatience(100);
    // Only between tasks can TBB lend this thread to another pool.
    constexpr std::chrono::milliseconds kLongestStay(2);
    const int thread = own_thread();
    Clock::time_point since = Clock::now();
    const Clock::time_point end = since + kLongestStay;
    while (waiting_tasks.load(std::memory_order_relaxed) == 0) {
      if (help(thread)) {
        since = Clock::now();
      } else if (tasks.load(std::memory_order_relaxed) == 0 ||
                 Clock::now() > std::min(since + kPatience, end)) {
        break;
      } else {
        allowance != nullptr ? std::this_thread::yield() : relax();
      }
    }
    --helpers;
    help(thread);  // a loop may have just counted on it
  }

  /// For a task that has been counted.
  template <class F>
  void run_task(const F& task) {
    try {
      task();
    } catch (...) {
      --tasks;
      throw;
    }
    if (--tasks == 0) return;
    ++helpers;
    linger();
  }

  void call_helpers(int wanted) noexcept {
    for (wanted -= helpers.load(std::memory_order_relaxed); wanted > 0; --wanted) {
      ++helpers;
      try {
        arena.execute([this] { group.run([this] { linger(); }); });
      } catch (...) {  // a variable's update must not stop because TBB lacks memory or threads
        --helpers;
        return;
      }
    }
  }

  static constexpr int kMostLoops = 16;
  int threads;
  std::shared_ptr<void> allowance;
  std::shared_ptr<tbb::task_arena> lease;
  tbb::task_arena& arena = *lease;
  std::vector<Loop> loops;
  /// Those that have not ended, and those that have not begun; and the threads that linger or will.
  std::atomic<int> tasks = 0;
  std::atomic<int> waiting_tasks = 0;
  std::atomic<int> helpers = 0;
  tbb::task_group group;
};

ThreadPool::ThreadPool(int threads) : threads_(threads), arena_(std::make_unique<Arena>(threads)) {}

ThreadPool::~ThreadPool() {
  if (arena_->arena.is_active()) run_and_wait([] {});
}

void ThreadPool::spawn(std::function<void()> task) {
  auto owned = std::make_unique<std::function<void()>>(std::move(task));
  hand_over(owned.get());
  ++arena_->tasks;
  ++arena_->waiting_tasks;
  try {
    arena_->arena.execute([&] {
      arena_->group.run([this, raw = owned.get()] {
        --arena_->waiting_tasks;
        arena_->run_task([&] {
          take_over(raw);
          (*std::unique_ptr<std::function<void()>>(raw))();
          hand_over(&arena_->group);
        });
      });
    });
  } catch (...) {
    --arena_->tasks;
    --arena_->waiting_tasks;
    throw;
  }
  std::ignore = owned.release();
}

void ThreadPool::run_and_wait(const std::function<void()>& task) {
  const HandOff hand_off;
  arena_->arena.execute([&] {
    arena_->group.run_and_wait([&] {
      ++arena_->tasks;
      arena_->run_task([&] { hand_off.run(task); });
    });
  });
  take_over(&arena_->group);
}

void ThreadPool::parallel_for(std::int64_t count, std::int64_t grain,
                              const std::function<void(std::int64_t, std::int64_t)>& body) {
  constexpr int kSpins = 4096;
  const auto pieces = static_cast<int>(std::min<std::int64_t>(
      count / std::max<std::int64_t>(grain, 1), std::int64_t{kPiecesPerThread} * threads_));
  Arena& arena = *arena_;
  const auto loop =
      pieces > 1 ? std::ranges::find_if(arena.loops, &Loop::acquire) : arena.loops.end();
  if (loop == arena.loops.end()) return body(0, count);
  std::exception_ptr error;
  {
    const HandOff hand_off;
    const int thread = arena.own_thread();
    loop->open(body, hand_off, count, pieces);
    arena.call_helpers(std::min(pieces, threads_) - 1);
    loop->help(thread);
    for (int spins = 0; !loop->is_done(); spins = std::min(spins + 1, kSpins)) {
      if (spins > kSpins / 16 && arena.help(thread)) continue;
      arena.allowance == nullptr&& spins != kSpins ? relax() : std::this_thread::yield();
    }
    error = loop->release();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace freshet::internal
