// One GPU's streams, and the events that order their work.
//
// Work is numbered with tickets as it is enqueued, and each buffer remembers the tickets that last
// used it. Whatever touches the buffer next waits for those on other streams. That one rule covers
// data edges, loops, reuse in place, frees, and one run after another.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <deque>
#include <memory>

#include "core/device/device.h"

namespace freshet::internal::cuda {

constexpr int kComputeStreams = 4;
/// For the small kernels, such as a weight's cast, that would otherwise wait for an unrelated large
/// one, and make their own users wait too.
constexpr int kSideStream = kComputeStreams;
constexpr int kCopyStream = kSideStream + 1;
constexpr int kCollectiveStream = kCopyStream + 1;
/// It is given no work.
constexpr int kCaptureStream = kCollectiveStream + 1;
constexpr int kStreams = kCaptureStream + 1;

/// 0 is before all work.
using Ticket = std::uint64_t;

/// The work that has used one buffer.
struct Uses {
  std::array<Ticket, kStreams> last{};
  Ticket written = 0;
  int writer = 0;

  int latest_stream() const;
};

using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;
/// An event of the current device.
Event make_event(unsigned flags = cudaEventDisableTiming);

/// Its owner serializes all calls, and makes its device the current one.
class Streams {
 public:
  /// A stream is made when it is first asked for.
  cudaStream_t handle(int stream);
  /// Null if it has not been.
  cudaStream_t existing(int stream) const { return streams_[stream].handle.get(); }
  /// The stream for a kernel whose newest computed input is `input`, if it has one. That is the
  /// input's own, unless a kernel that is worth running apart has taken that stream since.
  int choose(const Uses* input, bool forks) const;

  /// Starts the next ticket's work. Until `end`, the calls below concern it.
  void begin(int stream, bool forks = false);
  void end() { streams_[current_].tail = ticket_; }
  int current() const { return current_; }
  Ticket ticket() const { return ticket_; }
  void read(Uses& uses);
  void write(Uses& uses);
  /// Waits for all that the other streams have been given.
  void join();
  std::unique_ptr<Stamp> stamp();

  /// Makes `stream` wait for all the uses on other streams. It may be called at any time.
  void wait_for_all(int stream, const Uses& uses);

 private:
  struct Mark {
    Ticket ticket;
    Event event;
  };
  struct Stream {
    std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> handle{nullptr, nullptr};
    /// Its last work, and its last that forked.
    Ticket tail = 0;
    Ticket forked = 0;
    /// How far it has waited for each other stream.
    std::array<Ticket, kStreams> seen{};
    /// Its most recent events, oldest first.
    std::deque<Mark> marks;
  };

  /// Records an event after all of the stream's work, unless there is one.
  void mark(int stream);
  void wait(int stream, int other, Ticket ticket);

  std::array<Stream, kStreams> streams_;
  Ticket ticket_ = 0;
  int current_ = 0;
  int last_compute_ = 0;
};

}  // namespace freshet::internal::cuda
