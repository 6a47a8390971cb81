// Notes what one run's kernels do, for a Trace.
#pragma once

#include <freshet/trace.h>

#include <chrono>
#include <thread>

#include "runtime/plan/plan.h"

namespace freshet::internal {

class Recorder {
 public:
  Recorder(Trace trace, Devices& devices) : trace_(std::move(trace)), devices_(devices) {}

  /// Times `compute`, which runs or enqueues a kernel and leaves its `outputs`. Any thread may.
  void record(const Instruction& kernel, std::span<const Tensor> outputs,
              const std::function<void()>& compute);
  /// Adds the run to the trace. Its GPUs must have finished. The run has committed by then, or is
  /// committing, so a failure to record is only a warning.
  void finish() noexcept;

 private:
  using Clock = std::chrono::steady_clock;
  struct Call {
    const Instruction* kernel;
    std::thread::id thread;
    Clock::time_point start;
    Clock::time_point end{};
    std::unique_ptr<Stamp> started{};
    std::unique_ptr<Stamp> ended{};
    Types outputs{};
    std::size_t in_use = 0;
  };

  void add_to_trace();

  Trace trace_;
  Devices& devices_;
  std::mutex mutex_;
  std::deque<Call> calls_;
  bool is_whole_ = true;
};

}  // namespace freshet::internal
