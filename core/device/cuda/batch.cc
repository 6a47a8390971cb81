// Holds a run's launches back on a tape, so that they can go to the GPU as one graph.
//
// The host still walks the whole plan in each run. So its loops, branches and scalars are always
// this run's, and a graph is replayed only if it is exactly what would have been launched.
#include <algorithm>

#include "core/device/cuda/gpu.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"

namespace freshet::internal::cuda {
namespace {

constexpr std::size_t kBlockBytes = 128 << 10;
constexpr std::size_t kParameterAlignment = 8;
constexpr std::size_t kMostMeasured = 1024;
/// Without a run that measures, an arena starts with this.
constexpr std::size_t kUnmeasured = 256 << 10;

}  // namespace

class Gpu::Lease final : public Batching {
 public:
  explicit Lease(Gpu& gpu) : gpu_(gpu) { gpu.batch_.is_leased = true; }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  Lease(Lease&&) = delete;
  Lease& operator=(Lease&&) = delete;
  ~Lease() override {
    const std::scoped_lock lock(gpu_.mutex_);
    Batch& batch = gpu_.batch_;
    gpu_.forget_tape();
    const std::size_t needed = batch.layout.take_extent();
    // A run that failed may have asked for more than there is.
    if (std::uncaught_exceptions() == exceptions_) {
      batch.needed_lately = std::max(batch.needed_lately, needed);
      // A run that measures lays its tensors out a little differently.
      if (needed > batch.wanted) batch.wanted = needed + (needed / 64);
    } else if (!batch.fits) {
      batch.measured.erase(batch.kernels);
    }
    batch.is_leased = batch.uses_arena = batch.fits = false;
  }

  void flush() override {
    const Turn turn(gpu_, 0);
    gpu_.launch_tape();
  }

 private:
  Gpu& gpu_;
  int exceptions_ = std::uncaught_exceptions();
};

std::unique_ptr<Batching> Gpu::batch(std::uint64_t kernels) {
  const Turn turn(*this, 0);
  if (batch_.is_leased || !batch_.layout.is_empty()) return nullptr;
  auto lease = std::make_unique<Lease>(*this);
  batch_.layout = {};
  batch_.kernels = kernels;
  if (batch_.measured.size() == kMostMeasured) batch_.measured.clear();
  // A first run leaves the arena idle, so that it can be given up if memory is short.
  if (batch_.measured.insert(kernels).second && gpu_uses("rehearsal")) return lease;
  size_arena();
  batch_.uses_arena = batch_.fits = memory_of(batch_.arena) != nullptr;
  return lease;
}

void Gpu::size_arena() {
  if (batch_.wanted == 0 && !gpu_uses("rehearsal")) batch_.wanted = kUnmeasured;
  if (batch_.wanted <= batch_.arena.bytes().size() || batch_.wanted >= batch_.refused) return;
  batch_.arena = Tensor();
  try {
    if (memory_of(batch_.block) == nullptr) batch_.block = allocate_own(kBlockBytes);
    batch_.arena = allocate_own(batch_.wanted);
  } catch (const Error& error) {
    if (!is_out_of_memory(error)) throw;
    batch_.refused = batch_.wanted;  // the pool may still have room for the pieces
  }
}

void* Gpu::add_parameter(std::span<const std::byte> bytes) {
  std::vector<std::byte>& parameters = batch_.parameters;
  if (is_taping() && parameters.size() + bytes.size() > kBlockBytes) go_live();
  if (!is_taping()) return nullptr;
  std::byte* place = raw<std::byte>(batch_.block) + parameters.size();
  batch_.tape.key.push_back(reinterpret_cast<std::uintptr_t>(place));
  parameters.insert(parameters.end(), bytes.begin(), bytes.end());
  parameters.resize(parameters.size() + (-parameters.size() % kParameterAlignment));
  return place;
}

// To the streams, it is one piece of work that writes the whole arena.
void Gpu::launch_tape() {
  if (batch_.fits && (submission_ != nullptr || !batch_.tape.entries.empty())) {
    for (const auto& [tensor, writes] : batch_.held)
      writes ? streams_.write(*uses_of(tensor)) : streams_.read(*uses_of(tensor));
    streams_.write(*uses_of(batch_.arena));
    streams_.write(*uses_of(batch_.block));
    if (!batch_.parameters.empty()) send(batch_.parameters, batch_.block);
    graphs_.launch(batch_.tape, current_stream(), streams_.handle(kCaptureStream));
  }
  forget_tape();
  batch_.layout.settle();
}

void Gpu::forget_tape() {
  batch_.tape.clear();
  batch_.held.clear();
  batch_.parameters.clear();
  batch_.borrowed = 0;
}

void Gpu::go_live() {
  batch_.tape.close(submission_->node, submission_->forks, batch_.kernels);
  turn_.emplace(*this, 0);
  launch_tape();
}

}  // namespace freshet::internal::cuda
