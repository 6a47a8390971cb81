// The signals that ask a `fit` to save and end.
#pragma once

#include <freshet/session.h>

#include <atomic>

namespace freshet::internal {

/// It passes through the Trainer's loops and the callbacks, up to where `fit` saves.
struct Signalled : std::exception {
  explicit Signalled(int number) : number(number) {}
  int number;
};

/// The process's handlers of SIGINT and SIGTERM are these for as long as any of them lives.
class Signals {
 public:
  explicit Signals(Session& session);
  Signals(const Signals&) = delete;
  Signals& operator=(const Signals&) = delete;
  Signals(Signals&&) = delete;
  Signals& operator=(Signals&&) = delete;
  ~Signals();

  /// The number of the one that came, or 0.
  static const std::atomic<int>& caught();
  /// Throws Signalled if any process has caught one. All must call it.
  void poll() const;

 private:
  Session& session_;
};

}  // namespace freshet::internal
