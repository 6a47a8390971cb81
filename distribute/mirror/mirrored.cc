// The mirrored strategy: its replicas, its transports, and the pass that a session asks it for.
#include <freshet/mirrored.h>

#include <algorithm>

#include "core/build/scopes.h"
#include "core/tensor/message.h"
#include "distribute/mirror/rewrite.h"
#include "runtime/session/session_state.h"

namespace freshet {
namespace internal {

#ifndef FRESHET_WITH_NCCL
std::shared_ptr<Nccl> start_nccl(const Replicas& /*replicas*/, Processes* /*processes*/,
                                 std::chrono::duration<double> /*timeout*/) {
  fail("Freshet was built without it");
}
#endif

namespace {

std::vector<std::string> default_devices() {
  const Place& place = process_place();
  const int gpus = gpu_count();
  if (gpus == 0) return {"cpu:0"};
  const int share = std::max(gpus / place.local_count, 1);
  std::vector<std::string> devices;
  devices.reserve(share);
  for (int i = 0; i < share; ++i)
    devices.push_back(message("gpu:{}", ((place.local_rank * share) + i) % gpus));
  return devices;
}

class Mirror final : public Replication {
 public:
  Mirror(const std::vector<std::string>& devices, const MirrorOptions& options,
         const SessionOptions& session)
      : options_(options) {
    const Place& place = process_place();
    const auto count = static_cast<int>(devices.size());
    replicas_ = {devices, place.rank * count, place.count * count};
    const bool on_gpus = devices.front().starts_with("gpu");
    for (const std::string& device : devices) require_device(device);
    if (place.count > 1) {
      transports_.processes = std::make_shared<Processes>(options.timeout);
      require(all_have(count),
              "every process must have the same number of replicas; this one has {}", count);
      require(all_have(on_gpus ? 1 : 0),
              "either all processes have their replicas on GPUs, or none");
      require(all_have(static_cast<std::int64_t>(session.seed)),
              "every process must have the same seed; this one has {}", session.seed);
    }
    if (on_gpus && replicas_.total > 1) try_nccl();
  }

  const std::vector<std::string>& devices() const override { return replicas_.devices; }

  Replicated replicate(const Rewritten& inlined, const std::vector<Shape>& feed_shapes,
                       const Planning& planning) override {
    return rewrite(inlined, analyze(inlined, feed_shapes, planning, replicas_.total > 1),
                   {replicas_, transports_, planning, options_.bucket_bytes});
  }

  std::vector<Tensor> share_out(const Node& variable, const Tensor& value) const override {
    std::vector<Tensor> parts;
    parts.reserve(replicas_.count());
    for (int replica = 0; replica < replicas_.count(); ++replica)
      parts.push_back(replicas_.local_tensor(replica, value, sharding_of_variable(variable)));
    return parts;
  }

  void watch(std::chrono::steady_clock::duration waited) override {
    if (transports_.nccl != nullptr) transports_.nccl->watch(waited);
    if (transports_.processes != nullptr) transports_.processes->watch(waited);
  }

  bool is_ordered() const override {
    return transports_.nccl != nullptr || transports_.processes != nullptr;
  }

  void agree(std::uint64_t fingerprint, const Limits& limits) override {
    require(transports_.processes == nullptr ||
                all_have(static_cast<std::int64_t>(fingerprint), &limits),
            "the processes are not making the same run: one has skipped a run, or made one more");
  }

  // Within a process each collective is enqueued on all GPUs at once, so none is left half done.
  void note_failure() override {
    if (transports_.processes == nullptr) return;
    transports_.processes->give_up();
    if (transports_.nccl != nullptr) transports_.nccl->abort();
  }

  bool is_first_process() const override { return process_place().rank == 0; }
  bool spans_processes() const override { return replicas_.spans_processes(); }

  std::int64_t largest_of_all(std::int64_t number) override {
    return transports_.processes != nullptr ? std::ranges::max(from_each(number, nullptr)) : number;
  }

 private:
  std::vector<std::int64_t> from_each(std::int64_t number, const Limits* limits) const {
    std::vector<std::int64_t> each(process_place().count);
    each[process_place().rank] = number;
    return transports_.processes->sum(each, limits).to_vector<std::int64_t>();
  }

  /// Whether every process gives the same number.
  bool all_have(std::int64_t number, const Limits* limits = nullptr) const {
    return std::ranges::count(from_each(number, limits), number) == process_place().count;
  }

  void try_nccl() {
    std::string why = "another process could not start it";
    try {
      transports_.nccl = start_nccl(replicas_, transports_.processes.get(), options_.timeout);
    } catch (const Error& error) {
      why = error.what();
    }
    if (transports_.processes != nullptr && !all_have(transports_.nccl != nullptr ? 1 : 0))
      transports_.nccl = nullptr;
    if (transports_.nccl != nullptr) return;
    warn(
        message("NCCL could not start ({}), so the GPUs add up by copies, which is slower. The "
                "usual causes are a small "
                "/dev/shm or limit on locked memory (in Docker, pass --shm-size=1g --ulimit "
                "memlock=-1), a wrong "
                "NCCL_SOCKET_IFNAME, or two processes on one GPU. NCCL_DEBUG=INFO tells more",
                why));
  }

  MirrorOptions options_;
  Replicas replicas_{};
  Transports transports_;
};

}  // namespace
}  // namespace internal

using namespace internal;

Strategy mirrored(const std::vector<std::string>& devices, const MirrorOptions& options) {
  require(options.timeout.count() > 0, "mirrored: the timeout must be positive, not {}",
          options.timeout.count());
  std::vector<std::string> names;
  for (const std::string& device : devices) {
    const std::string name = canonical_device(device);
    require(std::ranges::count(names, name) == 0, "mirrored: {} is listed twice", name);
    // Their kernels round differently, so their copies of the variables would drift apart.
    require(names.empty() || name[0] == names[0][0],
            "mirrored: the replicas must be all on GPUs or all on CPUs");
    names.push_back(name);
  }
  return SessionAccess::strategy([names, options](const SessionOptions& session) {
    return std::make_shared<Mirror>(names.empty() ? default_devices() : names, options, session);
  });
}

int process_rank() { return process_place().rank; }
int process_count() { return process_place().count; }

}  // namespace freshet
