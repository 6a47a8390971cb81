// Adding up over GPUs, with non-blocking communicators, which can be aborted.
#include "distribute/collectives/nccl.h"

#ifdef FRESHET_WITH_NCCL
#include <nccl.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <thread>

#include "core/device/cuda/gpu.h"
#include "core/device/cuda/status.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"
#include "runtime/exec/limits.h"

#define FRESHET_NCCL(function) FRESHET_LOADED(function, FRESHET_NCCL_LIBRARY, "libnccl.so.2")

namespace freshet::internal {
namespace {

/// How long closing waits for the other processes, which may have died or gone on with other work.
constexpr std::chrono::seconds kLongestClosing(10);
constexpr std::chrono::milliseconds kGuardPeriod(100);

/// NCCL takes one thread at a time on a GPU, whichever communicator it uses, and all GPUs must get
/// their launches in one order. It is taken last, and no launch happens under it, so that the
/// watchdog gets it.
std::mutex calling;

void check(ncclResult_t result, const char* call) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  // The last error is the process's, and is never cleared, so it may be an earlier one.
  const std::string last = FRESHET_NCCL(ncclGetLastError)(nullptr);
  fail("{} failed: {}{}{}", call, FRESHET_NCCL(ncclGetErrorString)(result),
       last.empty() ? "" : "; NCCL's last message was: ", last);
}

ncclDataType_t nccl_type(DType dtype) {
  if (is_float(dtype)) return dtype == f32 ? ncclFloat32 : ncclFloat64;
  if (dtype == u8) return ncclUint8;
  return dtype == i32 ? ncclInt32 : ncclInt64;
}

ncclUniqueId new_id() {
  ncclUniqueId id;
  check(FRESHET_NCCL(ncclGetUniqueId)(&id), "ncclGetUniqueId");
  return id;
}

/// The first process's id. The others must hear from it even if it has none.
ncclUniqueId shared_id(Processes& processes, bool is_first) {
  Tensor bytes(u8, {sizeof(ncclUniqueId) + 1});
  std::string why = "the first process could not start it";
  try {
    const ncclUniqueId own = is_first ? new_id() : ncclUniqueId{};
    std::memcpy(raw<void>(bytes), &own, sizeof(own));
    raw<std::uint8_t>(bytes)[sizeof(own)] = is_first ? 1 : 0;
  } catch (const Error& error) {
    why = error.what();
  }
  bytes = processes.sum(bytes);
  ncclUniqueId id;
  require(raw<std::uint8_t>(bytes)[sizeof(id)] == 1, "{}", why);
  std::memcpy(&id, raw<void>(bytes), sizeof(id));
  return id;
}

class Communicators final : public Nccl {
 public:
  Communicators(Replicas replicas, const ncclUniqueId& id, std::chrono::duration<double> timeout)
      : replicas_(std::move(replicas)), timeout_(timeout) {
    const std::scoped_lock lock(calling);
    or_abort([&] { connect(id); });
    cuda::watch_for_exit();
    watchdog_ = std::jthread([this](const std::stop_token& stop) { guard(stop); });
  }
  Communicators(const Communicators&) = delete;
  Communicators& operator=(const Communicators&) = delete;
  Communicators(Communicators&&) = delete;
  Communicators& operator=(Communicators&&) = delete;
  // The last collective's data may still be on its way to other processes, and only finalizing
  // flushes it.
  ~Communicators() override {
    watchdog_ = {};
    if (cuda::is_exiting()) std::ignore = last_.release();
    if (communicators_.empty() || cuda::is_exiting()) return;
    const std::scoped_lock lock(calling);
    timeout_ = std::min<std::chrono::duration<double>>(timeout_, kLongestClosing);
    try {
      in_group("ncclCommFinalize",
               [&](int i) { return FRESHET_NCCL(ncclCommFinalize)(communicators_[i]); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is no one to tell
    }
    abort_all();  // which frees them; ncclCommDestroy would wait for the host's other ranks
  }

  std::vector<Tensor> all_reduce(const std::vector<Tensor>& parts) override try {
    return cuda::Gpu::together(parts, [&](const std::vector<cuda::Gpu::Part>& each) {
      const std::scoped_lock alone(cuda::synchronizing_mutex());
      std::unique_lock lock(calling);
      // Aborting comes before the outputs are freed, while the streams are still locked.
      or_abort([&] {
        is_settled({});
        if (communicators_.empty()) {
          require(!replicas_.spans_processes(),
                  "an earlier run failed, so the processes are out of step; restart the job");
          connect(new_id());
        }
        in_group("ncclAllReduce", [&](int i) {
          return FRESHET_NCCL(ncclAllReduce)(each[i].input, each[i].output, parts[i].size(),
                                             nccl_type(parts[i].dtype()), ncclSum,
                                             communicators_[i], each[i].stream);
        });
        if (last_ == nullptr) last_ = cuda::make_event();
        deadline_ = std::chrono::steady_clock::now() + timeout_;
      });
      lock.unlock();
      if (const cudaError_t status = cudaEventRecord(last_.get(), each.back().stream);
          status != cudaSuccess) {
        abort();
        cuda::check(status, "cudaEventRecord");
      }
    });
  } catch (...) {
    abort();
    throw;
  }

  void watch(std::chrono::steady_clock::duration waited) override {
    const std::scoped_lock lock(calling);
    or_abort([&] { is_settled(waited); });
  }

  void abort() override {
    const std::scoped_lock lock(calling);
    abort_all();
  }

 private:
  template <class F>
  void or_abort(const F& action) {
    try {
      action();
    } catch (...) {
      abort_all();
      throw;
    }
  }

  /// A thread that launches may block behind a stuck collective, and could then not look at the
  /// clock. This one never launches.
  void guard(const std::stop_token& stop) {
    std::mutex idle;
    std::unique_lock resting(idle);
    std::condition_variable_any nothing;
    while (!nothing.wait_for(resting, stop, kGuardPeriod, [&] { return stop.stop_requested(); })) {
      const std::scoped_lock lock(calling);
      if (cuda::is_exiting()) return;
      if (!deadline_ || std::chrono::steady_clock::now() < *deadline_) continue;
      deadline_.reset();
      cudaSetDevice(device_index(replicas_.devices.back()));
      if (cudaEventQuery(last_.get()) != cudaErrorNotReady) continue;
      abort_all();
      was_overdue_ = true;
    }
  }

  void abort_all() noexcept {
    deadline_.reset();
    was_overdue_ = false;
    for (ncclComm_t communicator : std::exchange(communicators_, {})) {
      if (communicator != nullptr) FRESHET_NCCL(ncclCommAbort)(communicator);
    }
  }

  /// Whether all calls so far have been carried out, as far as the host goes.
  bool is_settled(std::chrono::steady_clock::duration waited) const {
    bool settled = true;
    for (ncclComm_t communicator : communicators_) {
      ncclResult_t state = ncclSuccess;
      check(FRESHET_NCCL(ncclCommGetAsyncError)(communicator, &state), "ncclCommGetAsyncError");
      check(state, "an NCCL operation");
      settled = settled && state == ncclSuccess;
    }
    require(waited <= timeout_ && !was_overdue_,
            "NCCL has not finished in {} seconds: a GPU or another process has stopped",
            timeout_.count());
    return settled;
  }

  /// Nothing is on the streams until the group has ended and settled.
  template <class F>
  void in_group(const char* name, const F& call) {
    check(FRESHET_NCCL(ncclGroupStart)(), "ncclGroupStart");
    try {
      for (int i = 0; i < replicas_.count(); ++i) {
        FRESHET_CUDA(cudaSetDevice, device_index(replicas_.devices[i]));
        check(call(i), name);
      }
    } catch (...) {
      FRESHET_NCCL(ncclGroupEnd)();  // or this thread's next calls would still be in it
      throw;
    }
    check(FRESHET_NCCL(ncclGroupEnd)(), name);
    const auto start = std::chrono::steady_clock::now();
    const RunOptions unlimited;
    Limits(unlimited).wait_until(
        [&] { return is_settled(std::chrono::steady_clock::now() - start); });
  }

  void connect(const ncclUniqueId& id) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    communicators_.assign(replicas_.count(), nullptr);
    in_group("ncclCommInitRankConfig", [&](int i) {
      return FRESHET_NCCL(ncclCommInitRankConfig)(&communicators_[i], replicas_.total, id,
                                                  replicas_.first + i, &config);
    });
  }

  Replicas replicas_;
  std::chrono::duration<double> timeout_;
  std::vector<ncclComm_t> communicators_;
  /// The end of the last collective on the last GPU, and when it is overdue.
  cuda::Event last_{nullptr, &cudaEventDestroy};
  std::optional<std::chrono::time_point<std::chrono::steady_clock, std::chrono::duration<double>>>
      deadline_;
  bool was_overdue_ = false;
  std::jthread watchdog_;
};

}  // namespace

std::shared_ptr<Nccl> start_nccl(const Replicas& replicas, Processes* processes,
                                 std::chrono::duration<double> timeout) {
  return std::make_shared<Communicators>(
      replicas, processes != nullptr ? shared_id(*processes, replicas.first == 0) : new_id(),
      timeout);
}

}  // namespace freshet::internal
#endif
