// What lets `fit` go on where an earlier one stopped.
#pragma once

#include <freshet/trainer.h>

#include <csignal>

namespace freshet::internal {

/// How far an epoch has come.
struct Pass {
  /// Its number for the dataset, and the batches taken from it.
  std::int64_t number = 0;
  std::int64_t batches = 0;
  /// Of the losses, weighted by their examples.
  double total = 0;
  double examples = 0;
  /// The steps that loss scaling had skipped when it began.
  double skipped = 0;
};

/// Saves a `fit`'s checkpoints, and meanwhile catches the signals that ask it to end.
class Resumer {
 public:
  /// It restores the newest checkpoint, if there is one, into the session, `progress` and `pass`.
  Resumer(const CheckpointOptions& options, Progress& progress, Pass& pass);
  Resumer(const Resumer&) = delete;
  Resumer& operator=(const Resumer&) = delete;
  Resumer(Resumer&&) = delete;
  Resumer& operator=(Resumer&&) = delete;
  ~Resumer();

  /// Between steps: saves if that is due, or `now`. After a signal, it saves and throws
  /// Interrupted.
  void save_if_due(bool now = false);

 private:
  using Clock = std::chrono::steady_clock;

  void save();

  const CheckpointOptions& options_;
  Checkpoints checkpoints_;
  Progress& progress_;
  Pass& pass_;
  Clock::time_point saved_at_ = Clock::now();
  std::string last_path_;
};

}  // namespace freshet::internal
