// The threads of one run: a oneTBB arena. This file's source is the only one that includes TBB.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace freshet::internal {

constexpr int kMaxThreads = 1024;

/// The threads that this process may run at once.
int hardware_threads();

class ThreadPool {
 public:
  /// `threads` includes the calling thread.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ThreadPool(ThreadPool&&) = delete;
  ThreadPool& operator=(ThreadPool&&) = delete;
  /// Waits for spawned tasks.
  ~ThreadPool();

  int threads() const { return threads_; }
  /// Starts `task`, which must not throw, on a free thread; else `run_and_wait` will run it.
  void spawn(std::function<void()> task);
  /// Calls `task`, and then works on spawned tasks until none is left.
  void run_and_wait(const std::function<void()>& task);
  /// Calls `body` on pieces of [0, count) that depend only on the arguments and `threads()`.
  /// It throws only what `body` does.
  void parallel_for(std::int64_t count, std::int64_t grain,
                    const std::function<void(std::int64_t, std::int64_t)>& body);

 private:
  struct Arena;

  int threads_;
  std::unique_ptr<Arena> arena_;
};

}  // namespace freshet::internal
