// One GPU's streams, and the events that order their work.
#include "core/device/cuda/streams.h"

#include <algorithm>

#include "core/device/cuda/status.h"

namespace freshet::internal::cuda {
namespace {

/// Waiting for older work than these cover waits for a little more than it must.
constexpr std::size_t kMarks = 32;

class TimedEvent final : public Stamp {
 public:
  TimedEvent(int stream, cudaStream_t handle) : stream_(stream) {
    FRESHET_CUDA(cudaEventRecord, event_.get(), handle);
  }

  int stream() const override { return stream_; }
  double microseconds_since(const Stamp& other) const override {
    float milliseconds = 0;
    FRESHET_CUDA(cudaEventElapsedTime, &milliseconds,
                 static_cast<const TimedEvent&>(other).event_.get(), event_.get());
    return milliseconds * 1e3;
  }

 private:
  int stream_;
  Event event_ = make_event(cudaEventDefault);
};

}  // namespace

int Uses::latest_stream() const {
  return static_cast<int>(std::ranges::max_element(last) - last.begin());
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  FRESHET_CUDA(cudaEventCreateWithFlags, &event, flags);
  return {event, &cudaEventDestroy};
}

cudaStream_t Streams::handle(int stream) {
  auto& handle = streams_[stream].handle;
  if (handle == nullptr) {
    cudaStream_t made = nullptr;
    FRESHET_CUDA(cudaStreamCreateWithFlags, &made, cudaStreamNonBlocking);
    handle = {made, &cudaStreamDestroy};
  }
  return handle.get();
}

int Streams::choose(const Uses* input, bool forks) const {
  const bool has_input = input != nullptr;
  const int own = has_input ? input->writer : last_compute_;
  if (streams_[own].forked <= (has_input ? input->written : 0)) return own;
  if (!forks) return kSideStream;
  const auto* const idlest = std::ranges::min_element(
      streams_.data(), streams_.data() + kComputeStreams, {}, &Stream::tail);
  return static_cast<int>(idlest - streams_.data());
}

void Streams::begin(int stream, bool forks) {
  handle(stream);
  // What only needs the work before this kernel must not have to wait for the kernel too.
  if (forks) mark(stream);
  current_ = stream;
  if (stream < kComputeStreams) last_compute_ = stream;
  ++ticket_;
  if (forks) streams_[stream].forked = ticket_;
}

void Streams::read(Uses& uses) {
  wait(current_, uses.writer, uses.written);
  uses.last[current_] = ticket_;
}

void Streams::write(Uses& uses) {
  wait_for_all(current_, uses);
  uses = {.written = ticket_, .writer = current_};
  uses.last[current_] = ticket_;
}

void Streams::join() {
  for (int other = 0; other < kStreams; ++other) wait(current_, other, streams_[other].tail);
}

std::unique_ptr<Stamp> Streams::stamp() {
  return std::make_unique<TimedEvent>(current_, handle(current_));
}

void Streams::wait_for_all(int stream, const Uses& uses) {
  for (int other = 0; other < kStreams; ++other) wait(stream, other, uses.last[other]);
}

void Streams::mark(int stream) {
  std::deque<Mark>& marks = streams_[stream].marks;
  const Ticket tail = streams_[stream].tail;
  if (tail == (marks.empty() ? 0 : marks.back().ticket)) return;
  // A wait uses the record that was the latest when it was enqueued, so events can be reused.
  Event event = marks.size() < kMarks ? make_event() : std::move(marks.front().event);
  if (marks.size() == kMarks) marks.pop_front();
  FRESHET_CUDA(cudaEventRecord, event.get(), handle(stream));
  marks.push_back({tail, std::move(event)});
}

void Streams::wait(int stream, int other, Ticket ticket) {
  Ticket& seen = streams_[stream].seen[other];
  if (stream == other || ticket <= seen) return;
  const std::deque<Mark>& marks = streams_[other].marks;
  if (marks.empty() || marks.back().ticket < ticket) mark(other);
  const Mark& first = *std::ranges::lower_bound(marks, ticket, {}, &Mark::ticket);
  FRESHET_CUDA(cudaStreamWaitEvent, handle(stream), first.event.get(), 0);
  seen = first.ticket;
}

}  // namespace freshet::internal::cuda
