// Seeing where a run's time and memory go.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace freshet {
namespace internal {
class Recorder;
struct TraceState;

/// A pointer that moving leaves as it is, so that its owner is never empty.
template <class T>
struct Shared : std::shared_ptr<T> {  // NOLINT(cppcoreguidelines-special-member-functions)
  explicit Shared(std::shared_ptr<T> pointer) : std::shared_ptr<T>(std::move(pointer)) {}
  Shared(const Shared&) = default;
  Shared& operator=(const Shared&) = default;
};
}  // namespace internal

/// What all the kernels of one op did.
struct OpTotal {
  std::string op;
  std::int64_t calls = 0;
  /// From start to end of each kernel, on its thread or its stream.
  double seconds = 0;
  /// The bytes of their outputs, and the most that their device held as one of them ended.
  std::size_t bytes = 0;
  std::size_t peak = 0;
};

/// A record of the successful runs that were given it, or a copy of it. It is thread-safe.
class Trace {
 public:
  /// The timeline ends after `max_kernels`; the totals go on.
  explicit Trace(std::size_t max_kernels = 200'000);

  /// Writes the timeline as JSON, for Perfetto or chrome://tracing.
  void write(const std::string& path) const;
  /// The slowest op first.
  std::vector<OpTotal> totals() const;
  /// The totals as a table.
  std::string summary() const;

 private:
  friend class internal::Recorder;
  internal::Shared<internal::TraceState> state_;
};

}  // namespace freshet
