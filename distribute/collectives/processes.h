// The processes that mpirun started. This file's source is the only one that includes MPI.
#pragma once

#include <freshet/tensor.h>

#include <chrono>
#include <memory>

namespace freshet::internal {

class Limits;

/// This process's place among all, and among those of its host.
struct Place {
  int rank = 0;
  int count = 1;
  int local_rank = 0;
  int local_count = 1;
};

/// It starts MPI if a launcher started this process.
const Place& process_place();

/// One session's channel to the same session of the other processes. It is thread-safe.
class Processes {
 public:
  /// Every process must make one. It, and `sum`, wait for at most `timeout`.
  explicit Processes(std::chrono::duration<double> timeout);

  /// Starts adding up a host tensor over the processes. The result is good once it has arrived.
  Tensor start_sum(const Tensor& tensor);
  Tensor sum(const Tensor& tensor, const Limits* limits = nullptr);
  /// Throws if that is longer than the timeout.
  void watch(std::chrono::steady_clock::duration waited);
  /// After a failed run the processes are out of step, so every later sum is an error.
  void give_up();

 private:
  struct Channel;
  class Sum;

  std::chrono::duration<double> timeout_;
  std::shared_ptr<Channel> channel_;
};

}  // namespace freshet::internal
