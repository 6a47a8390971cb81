// Training progress: a bar on a terminal, and plain lines anywhere else.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace examples {

class Progress {
 public:
  /// `unit` names what the throughput counts, such as "images".
  Progress(std::int64_t steps, std::string unit);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  Progress(Progress&&) = delete;
  Progress& operator=(Progress&&) = delete;
  /// Ends the bar's line if training stopped early.
  ~Progress();

  /// Notes a finished step. A loss that is not finite is an error.
  void step(double loss, std::int64_t items);

 private:
  using Clock = std::chrono::steady_clock;

  void show(double seconds);

  std::int64_t steps_;
  std::string unit_;
  bool on_terminal_;
  bool line_is_open_ = false;
  std::int64_t done_ = 0;
  std::int64_t items_ = 0;
  double loss_ = 0;  // a moving average
  double shown_at_ = 0;
  Clock::time_point start_ = Clock::now();
};

}  // namespace examples
