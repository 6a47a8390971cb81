// Deadlines and cancellation, and waiting that honours them.
#pragma once

#include <freshet/session.h>

#include <chrono>
#include <functional>

namespace freshet::internal {

/// When a run must stop.
class Limits {
 public:
  explicit Limits(const RunOptions& options, Replication* replication = nullptr);

  bool any() const { return options_.timeout || options_.cancellation; }
  /// Why the run must stop now, or null.
  const char* exceeded() const;
  /// Polls until `done`, and gives null; or gives why the run must stop first. A collective that
  /// fails meanwhile throws.
  const char* wait_until(const std::function<bool()>& done) const;

 private:
  const RunOptions& options_;
  Replication* replication_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace freshet::internal
