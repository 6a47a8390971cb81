// A GPU's memory: from its stream-ordered pool, or for a batched run from its arena.
#include <algorithm>
#include <bit>
#include <limits>

#include "core/device/cuda/gpu.h"
#include "core/device/cuda/status.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"

namespace freshet::internal::cuda {
namespace {

/// Trimming leaves the pool this multiple of what recent runs had in use, and a little more.
constexpr std::size_t kMostReserved = 4;
constexpr std::size_t kSlack = std::size_t{256} << 20U;

/// One of four sizes in each octave.
std::size_t size_class(std::size_t bytes) {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(bytes) / 4, 256);
  return (bytes + step - 1) / step * step;
}

}  // namespace

class Gpu::Buffer final : public Storage {
 public:
  Buffer(Gpu& gpu, std::size_t bytes) : Storage(bytes, &gpu), gpu_(gpu.shared_from_this()) {}

  void* data = nullptr;
  bool is_counted = false;
  /// For a batched run's tensor. Past the arena's end, that only holds its place.
  std::optional<std::size_t> offset;
  /// The arena or the inbox that it lies in, if any. It then has no uses of its own.
  Tensor whole;
  Uses uses;

 private:
  void dispose() noexcept override {
    gpu_->free(*this);
    delete this;
  }

  std::shared_ptr<Gpu> gpu_;
};

// Each pool takes twice the GPU's memory in addresses, and the peers that a destroyed one was open
// to leak into the next. So sessions share one, which is never destroyed.
void Gpu::open_pool() {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const std::scoped_lock lock(mutex);
  cudaMemPool_t& pool = pools[index_];
  if (pool == nullptr) {
    int has_pools = 0;
    FRESHET_CUDA(cudaDeviceGetAttribute, &has_pools, cudaDevAttrMemoryPoolsSupported, index_);
    require(has_pools != 0, "it has no stream-ordered memory pools");
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, index_};
    FRESHET_CUDA(cudaMemPoolCreate, &pool, &properties);
  }
  std::uint64_t keep_all = std::numeric_limits<std::uint64_t>::max();
  FRESHET_CUDA(cudaMemPoolSetAttribute, pool, cudaMemPoolAttrReleaseThreshold, &keep_all);
  pool_ = pool;
}

std::size_t Gpu::reserved() const {
  std::uint64_t bytes = 0;
  FRESHET_CUDA(cudaMemPoolGetAttribute, pool_, cudaMemPoolAttrReservedMemCurrent, &bytes);
  return bytes;
}

void* Gpu::take(std::size_t bytes) {
  void* memory = nullptr;
  cudaError_t status = cudaMallocFromPoolAsync(&memory, bytes, pool_, current_stream());
  if (status == cudaErrorMemoryAllocation) {
    // The host may be far ahead, with frees that are still to happen and a pool that is in pieces.
    cudaGetLastError();
    drop_spares(true);
    for (int stream = 0; stream < kStreams; ++stream) {
      if (cudaStream_t handle = streams_.existing(stream))
        FRESHET_CUDA(cudaStreamSynchronize, handle);
    }
    FRESHET_CUDA(cudaMemPoolTrimTo, pool_, 0);
    status = cudaMallocFromPoolAsync(&memory, bytes, pool_, current_stream());
  }
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail("out of memory on gpu:{}: {} bytes were asked for, with {} in use and {} held", index_,
         bytes, stats_.in_use, reserved());
  }
  check(status, "cudaMallocFromPoolAsync");
  return memory;
}

Tensor Gpu::allocate(DType dtype, const Shape& shape) {
  return counted(allocate_scratch(dtype, shape));
}

Tensor Gpu::counted(Tensor tensor) {
  if (memory_of(tensor) == nullptr) return tensor;
  static_cast<Buffer*>(TensorAccess::storage(tensor))->is_counted = true;
  stats_.in_use += tensor.bytes().size();
  stats_.peak = std::max(stats_.peak, stats_.in_use);
  recent_peak_ = std::max(recent_peak_, stats_.in_use);
  return tensor;
}

Tensor Gpu::allocate_scratch(DType dtype, const Shape& shape) {
  const std::size_t bytes = byte_size(dtype, shape);
  if (bytes == 0) return TensorAccess::adopt(nullptr, nullptr, dtype, shape);
  Buffer& buffer = *std::make_unique<Buffer>(*this, bytes).release();
  const Tensor owner = TensorAccess::adopt(&buffer, nullptr, u8, {0});  // in case of an error
  if (is_batching()) buffer.offset = batch_.layout.take(bytes);
  if (buffer.offset && batch_.uses_arena && *buffer.offset + bytes <= batch_.arena.bytes().size()) {
    buffer.whole = batch_.arena;
    buffer.data = raw<std::byte>(batch_.arena) + *buffer.offset;
  } else {
    if (is_taping()) go_live();
    if (is_batching()) batch_.fits = false;
    buffer.data = take(bytes);
  }
  buffer.retain();
  Tensor tensor = TensorAccess::adopt(&buffer, buffer.data, dtype, shape);
  use(tensor, true);
  return tensor;
}

Tensor Gpu::allocate_own(std::size_t bytes) {
  auto buffer = std::make_unique<Buffer>(*this, bytes);
  void* data = buffer->data = take(bytes);
  streams_.write(buffer->uses);
  return TensorAccess::adopt(buffer.release(), data, u8, {static_cast<std::int64_t>(bytes)});
}

// Taking the first that is idle gives a step's feeds the same few addresses, and so few graphs.
Tensor Gpu::borrow(DType dtype, const Shape& shape) {
  const std::size_t bytes = size_class(byte_size(dtype, shape));
  std::vector<Inbox>& inboxes = inboxes_[bytes];
  auto idle = std::ranges::find_if(inboxes, is_unique, &Inbox::buffer);
  if (idle == inboxes.end()) {
    Tensor buffer = allocate_own(bytes);
    idle = inboxes.insert(inboxes.end(), {std::move(buffer)});
  }
  idle->was_used = true;
  // Each counts as at least this, since the search above goes through them all.
  constexpr std::size_t kLeast = 256 << 10;
  if (batch_.is_leased) batch_.borrowed += std::max(bytes, kLeast);
  auto part = std::make_unique<Buffer>(*this, byte_size(dtype, shape));
  part->whole = idle->buffer;
  return TensorAccess::adopt(part.release(), raw<void>(idle->buffer), dtype, shape);
}

void Gpu::drop_spares(bool even_recent) {
  for (auto& [bytes, inboxes] : inboxes_) {
    std::erase_if(inboxes, [&](const Inbox& inbox) { return even_recent || !inbox.was_used; });
    for (Inbox& inbox : inboxes) inbox.was_used = false;
  }
  if (batch_.fits || (memory_of(batch_.arena) != nullptr && !is_unique(batch_.arena))) return;
  const std::size_t needed = std::exchange(batch_.needed_lately, 0);
  if (even_recent || kMostReserved * needed < batch_.wanted) {
    batch_.arena = Tensor();
    batch_.wanted = needed;
  }
}

void Gpu::free(const Buffer& buffer) noexcept {
  if (is_exiting()) return;
  const std::scoped_lock lock(mutex_);
  if (buffer.is_counted) stats_.in_use -= buffer.bytes();
  try {
    if (buffer.offset) batch_.layout.give_back(*buffer.offset, buffer.bytes());
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the range is never reused
  }
  if (buffer.data == nullptr || memory_of(buffer.whole) != nullptr) return;
  try {
    select();
    const int stream = buffer.uses.latest_stream();
    streams_.wait_for_all(stream, buffer.uses);
    FRESHET_CUDA(cudaFreeAsync, buffer.data, streams_.handle(stream));
  } catch (const std::exception&) {
    // A destructor cannot report this. If the GPU is broken, its next call does.
    const std::scoped_lock alone(synchronizing_mutex());
    if (cudaSetDevice(index_) == cudaSuccess && cudaDeviceSynchronize() == cudaSuccess)
      cudaFree(buffer.data);
  }
}

void Gpu::trim() {
  const std::scoped_lock lock(mutex_);
  select();
  pinned_.trim();
  drop_spares(false);
  batch_.refused = SIZE_MAX;
  FRESHET_CUDA(cudaMemPoolTrimTo, pool_,
               (kMostReserved * std::exchange(recent_peak_, stats_.in_use)) + kSlack);
}

MemoryStats Gpu::memory() const {
  const std::scoped_lock lock(mutex_);
  select();
  MemoryStats stats = stats_;
  stats.reserved = reserved();
  return stats;
}

void Gpu::reset_peak_memory() {
  const std::scoped_lock lock(mutex_);
  stats_.peak = stats_.in_use;
}

Uses* Gpu::uses_of(const Tensor& tensor) const {
  if (memory_of(tensor) != this) return nullptr;
  Buffer& buffer = *static_cast<Buffer*>(TensorAccess::storage(tensor));
  return memory_of(buffer.whole) != nullptr ? uses_of(buffer.whole) : &buffer.uses;
}

bool Gpu::is_batched(const Tensor& tensor) {
  return static_cast<Buffer*>(TensorAccess::storage(tensor))->offset.has_value();
}

// Within a process, NCCL may let one GPU use another's buffers directly.
void Gpu::open_to(int peer) {
  if (peer == index_ || peers_.contains(peer)) return;
  int reachable = 0;
  FRESHET_CUDA(cudaDeviceCanAccessPeer, &reachable, peer, index_);
  const cudaMemAccessDesc access{{cudaMemLocationTypeDevice, peer},
                                 cudaMemAccessFlagsProtReadWrite};
  if (reachable != 0) FRESHET_CUDA(cudaMemPoolSetAccess, pool_, &access, 1);
  peers_.insert(peer);
}

}  // namespace freshet::internal::cuda
