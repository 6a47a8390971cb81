// The emulated GPUs: their streams, events and memory, and the check that accesses are ordered.
//
// Each stream has a vector clock, so a missing event is found when the work is enqueued, whatever
// order it then runs in. Device addresses are not host addresses, and are never used twice.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <stdexcept>

#include "tests/cuda/emulator/emulator.h"

namespace emulator {

/// A broken contract.
struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void demand(bool condition, const char* otherwise) {
  if (!condition) throw Violation(otherwise);
}

/// For each stream, how many of its operations come before.
using Clock = std::map<CUstream_st*, std::int64_t>;

struct Operation {
  enum class Kind : std::uint8_t { other, kernel, copy };

  Kind kind = Kind::other;
  std::function<void()> action{};
  Clock waits_for{};
  /// A further condition for it to run.
  std::function<bool()> is_ready{};
  bool is_convolution = false;
};

struct Allocation {
  /// Poisoned when it is first touched.
  std::byte* contents();

  CUmemPoolHandle_st* pool;
  std::size_t bytes;
  Clock writes{};
  Clock reads{};
  std::vector<std::byte> backing{};
};

/// Part of an allocation, which an operation has been cleared to use.
struct Region {
  std::shared_ptr<Allocation> allocation;
  std::size_t offset;

  std::byte* data() const { return allocation->contents() + offset; }
};

/// Of a kernel's access, only the first byte is known.
struct Access {
  const void* address;
  std::size_t bytes;
  bool writes;

  bool overlaps(const Access& other) const {
    const auto own = reinterpret_cast<std::uintptr_t>(address);
    const auto start = reinterpret_cast<std::uintptr_t>(other.address);
    return own < start + other.bytes && start < own + bytes;
  }
};

/// Adds to the graph that the stream is captured into.
void capture(CUstream_st& stream, const Access& access);
void capture(CUstream_st& stream, Operation operation);
/// Whether a capture has taken these calls over.
bool capture_record(CUevent_st& event, CUstream_st& stream);
bool capture_wait(CUstream_st& stream, const CUevent_st& event);
/// Throws, and invalidates this thread's capture, if that call is not allowed during it.
void demand_capturable(std::string_view call);

}  // namespace emulator

struct CUstream_st {
  int device;
  bool destroyed = false;
  std::deque<emulator::Operation> queue{};
  emulator::Clock clock{};
  std::int64_t enqueued = 0;
  std::int64_t done = 0;
  /// How many of its operations the host has seen to be done.
  std::int64_t seen = 0;
  std::int64_t last_kernel = 0;
  /// While it is captured: the graph, and the nodes that its next one follows.
  CUgraph_st* graph = nullptr;
  std::vector<cudaGraphNode_t> ends{};
};

struct CUevent_st {
  int device;
  bool is_timed = false;
  emulator::Clock clock{};
  std::chrono::steady_clock::time_point recorded{};
  /// If it was recorded in a capture.
  CUgraph_st* graph = nullptr;
  std::vector<cudaGraphNode_t> ends{};
};

struct CUmemPoolHandle_st {
  /// A stream's frees, which no other can count on until the host has seen the last one done.
  struct Frees {
    std::int64_t last;
    std::size_t bytes;
  };

  int device;
  std::size_t used = 0;
  std::size_t reserved = 0;
  std::map<CUstream_st*, Frees> frees{};
  bool has_peers = false;
};

namespace emulator {

/// All of it is used under `mutex`, which `call` takes.
class Machine {
 public:
  static Machine& get();
  static int& current_device();

  CUstream_st* new_stream();
  /// `stream`, checked to be alive and on the current device.
  static CUstream_st& usable(cudaStream_t stream);
  void enqueue(CUstream_st& stream, Operation operation);
  /// Runs up to that many operations, and gives whether it ran all that can run.
  bool advance(std::int64_t operations);
  /// Whether that work is done. If so, all that is enqueued from now on comes after it.
  bool observe(const Clock& clock);
  void finish(const Clock& clock);
  std::deque<CUstream_st>& streams() { return streams_; }
  std::int64_t copies_left() const;

  // These concern the operation that is enqueued next on `stream`.
  void* allocate(CUstream_st& stream, CUmemPoolHandle_st& pool, std::size_t bytes);
  void free(CUstream_st& stream, void* address);
  Region access(CUstream_st& stream, const void* address, std::size_t bytes, bool writes,
                int device = -1);

  /// For a running kernel that has found the address in memory.
  std::byte* contents_at(const void* address) const;
  int device_of(const void* allocation) const;
  /// For -1, on all.
  std::size_t bytes_on(int device) const;
  bool should_fail(const char* name, bool may_fail);

  std::recursive_mutex mutex;
  Settings settings;
  std::mt19937 random;
  std::map<std::string, std::int64_t, std::less<>> counts;
  std::vector<std::string> violations;
  /// Pinned host memory: its size, and the copies that use it.
  std::map<const std::byte*, std::pair<std::size_t, Clock>> pinned;
  /// NCCL's, in all threads.
  int open_groups = 0;
  std::size_t peak_bytes = 0;
  std::int64_t fails_in = 0;
  std::string failing;

 private:
  Machine();
  bool can_run(const CUstream_st& stream) const;

  std::deque<CUstream_st> streams_;
  std::vector<CUstream_st*> busy_;
  std::int64_t queued_ = 0;
  std::size_t freed_lately_ = 0;
  std::map<std::uintptr_t, std::shared_ptr<Allocation>> allocations_;
  /// Those too whose free is enqueued and has not run.
  std::map<std::uintptr_t, std::weak_ptr<Allocation>> present_;
  /// The last kernel, until the host has seen it done.
  CUstream_st* unseen_ = nullptr;
  Clock last_convolution_;
  std::map<int, std::size_t> bytes_on_;
  std::uintptr_t next_address_;
};

/// One call of a library whose statuses for a failure and for a misuse are those two. Calls that
/// only give things back do not fail on request.
template <class Status, class Body>
Status call(const char* name, Status failure, Status misuse, const Body& body) {
  Machine& machine = Machine::get();
  const std::scoped_lock lock(machine.mutex);
  const std::string_view text = name;
  const bool gives_back = text.find("Destroy") != text.npos || text.ends_with("Synchronize") ||
                          text == "ncclCommAbort" || text == "ncclGroupEnd" ||
                          text == "cudaFreeHost" || text == "cudaFree";
  if (machine.should_fail(name, !gives_back)) return failure;
  try {
    demand_capturable(text);
    return body(machine);
  } catch (const Violation& violation) {
    machine.violations.push_back(std::string(name) + ": " + violation.what());
    return misuse;
  }
}

/// The same for the CUDA runtime.
cudaError_t runtime_status(const char* name, const std::function<cudaError_t(Machine&)>& body);
/// `body` returns nothing if it succeeds whenever it keeps the contract.
template <class Body>
cudaError_t runtime_call(const char* name, const Body& body) {
  return runtime_status(name, [&](Machine& machine) {
    if constexpr (std::is_void_v<decltype(body(machine))>) {
      body(machine);
      return cudaSuccess;
    } else {
      return body(machine);
    }
  });
}

}  // namespace emulator
