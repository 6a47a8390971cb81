// The CUDA device: finding it, its memory, and the submission of kernels.
#include "core/device/cuda/gpu.h"

#include <limits>

#include "core/device/cuda/status.h"
#include "core/device/gpus.h"
#include "core/ir/ir.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"

namespace freshet::internal {

GpuCount count_gpus() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
    return {0, "no NVIDIA driver is installed"};
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return {count, "the driver finds no GPU"};
  cudaGetLastError();
  if (status != cudaErrorInsufficientDriver) return {0, cudaGetErrorString(status)};
  return {0, message("the NVIDIA driver is for CUDA {}.{}, and this build needs {}", driver / 1000,
                     driver % 1000 / 10, CUDART_VERSION / 1000)};
}

std::shared_ptr<Device> make_gpu(int index, const DeviceOptions& options) {
  try {
    return {new cuda::Gpu(index, options), [](const cuda::Gpu* gpu) {
              if (!cuda::is_exiting()) delete gpu;
            }};
  } catch (const Error& error) {
    fail("cannot use gpu:{}: {}", index, error.what());
  }
}

namespace cuda {
namespace {

/// Trimming leaves the pool this multiple of what recent runs had in use, and a little more.
constexpr std::size_t kMostReserved = 4;
constexpr std::size_t kSlack = std::size_t{256} << 20U;

void* allocate_pinned(std::size_t bytes) {
  void* memory = nullptr;
  if (cudaHostAlloc(&memory, bytes, cudaHostAllocPortable) == cudaSuccess) return memory;
  cudaGetLastError();
  return nullptr;
}

void free_pinned(void* memory) { cudaFreeHost(memory); }

}  // namespace

class Gpu::Buffer final : public Storage {
 public:
  Buffer(Gpu& gpu, std::size_t bytes)
      : Storage(bytes, &gpu), gpu_(gpu.shared_from_this()), data_(gpu.take(bytes)) {}
  void* data() const { return data_; }

  Uses uses;

 private:
  void dispose() noexcept override {
    gpu_->free(*this);
    delete this;
  }

  std::shared_ptr<Gpu> gpu_;
  void* data_;
};

Gpu::Gpu(int index, const DeviceOptions& options)
    : index_(index), options_(options), pinned_({allocate_pinned, free_pinned}) {
  select();
  watch_for_exit();
  int has_pools = 0;
  FRESHET_CUDA(cudaDeviceGetAttribute, &has_pools, cudaDevAttrMemoryPoolsSupported, index);
  require(has_pools != 0, "it has no stream-ordered memory pools");
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, index};
  cudaMemPool_t pool = nullptr;
  FRESHET_CUDA(cudaMemPoolCreate, &pool, &properties);
  pool_ = {pool, &cudaMemPoolDestroy};
  std::uint64_t keep_all = std::numeric_limits<std::uint64_t>::max();
  FRESHET_CUDA(cudaMemPoolSetAttribute, pool, cudaMemPoolAttrReleaseThreshold, &keep_all);
}

Gpu::~Gpu() {
  // Statuses are dropped: there is no one left to tell, and after a fault every call fails.
  cudaSetDevice(index_);
  for (int stream = 0; stream < kComputeStreams; ++stream) {
    if (void* memory = tools_[stream].workspace) cudaFreeAsync(memory, streams_.existing(stream));
  }
  for (int stream = 0; stream < kStreams; ++stream) {
    if (cudaStream_t handle = streams_.existing(stream)) cudaStreamSynchronize(handle);
  }
  cudaGetLastError();
}

void Gpu::select() const { FRESHET_CUDA(cudaSetDevice, index_); }

std::size_t Gpu::reserved() const {
  std::uint64_t bytes = 0;
  FRESHET_CUDA(cudaMemPoolGetAttribute, pool_.get(), cudaMemPoolAttrReservedMemCurrent, &bytes);
  return bytes;
}

void* Gpu::take(std::size_t bytes) {
  void* memory = nullptr;
  cudaError_t status = cudaMallocFromPoolAsync(&memory, bytes, pool_.get(), current_stream());
  if (status == cudaErrorMemoryAllocation) {
    // The host may be far ahead, with frees that are still to happen and a pool that is in pieces.
    cudaGetLastError();
    for (int stream = 0; stream < kStreams; ++stream) {
      if (cudaStream_t handle = streams_.existing(stream))
        FRESHET_CUDA(cudaStreamSynchronize, handle);
    }
    FRESHET_CUDA(cudaMemPoolTrimTo, pool_.get(), 0);
    status = cudaMallocFromPoolAsync(&memory, bytes, pool_.get(), current_stream());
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
  const std::size_t bytes = byte_size(dtype, shape);
  if (bytes == 0) return TensorAccess::adopt(nullptr, nullptr, dtype, shape);
  Buffer* buffer = std::make_unique<Buffer>(*this, bytes).release();
  streams_.write(buffer->uses);
  stats_.in_use += bytes;
  stats_.peak = std::max(stats_.peak, stats_.in_use);
  recent_peak_ = std::max(recent_peak_, stats_.in_use);
  return TensorAccess::adopt(buffer, buffer->data(), dtype, shape);
}

void Gpu::free(const Buffer& buffer) noexcept {
  if (is_exiting()) return;
  const std::scoped_lock lock(mutex_);
  stats_.in_use -= buffer.bytes();
  try {
    select();
    const int stream = buffer.uses.latest_stream();
    streams_.wait_for_all(stream, buffer.uses);
    FRESHET_CUDA(cudaFreeAsync, buffer.data(), streams_.handle(stream));
  } catch (const std::exception&) {
    // A destructor cannot report this. If the GPU is broken, its next call does.
    if (cudaSetDevice(index_) == cudaSuccess && cudaDeviceSynchronize() == cudaSuccess)
      cudaFree(buffer.data());
  }
}

void Gpu::trim() {
  const std::scoped_lock lock(mutex_);
  select();
  pinned_.trim();
  std::size_t wanted = (kMostReserved * std::exchange(recent_peak_, stats_.in_use)) + kSlack;
  for (const Tools& tools : tools_) wanted += tools.workspace_bytes;
  FRESHET_CUDA(cudaMemPoolTrimTo, pool_.get(), wanted);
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
  return &static_cast<Buffer*>(TensorAccess::storage(tensor))->uses;
}

namespace {

template <class F>
void for_each_tensor(const Tensor& tensor, const F& function) {
  const std::vector<Tensor>* items = tensor.dtype() == DType::none ? list_items(tensor) : nullptr;
  if (items == nullptr) return function(tensor);
  for (const Tensor& item : *items) for_each_tensor(item, function);
}

}  // namespace

void Gpu::submit(const Submission& submission, const std::function<void()>& enqueue) {
  const auto for_each_input = [&](const auto& function) {
    for (const Tensor* input : submission.inputs) {
      for_each_tensor(*input, [&](const Tensor& tensor) {
        if (Uses* uses = uses_of(tensor)) function(*uses);
      });
    }
  };
  const std::scoped_lock lock(mutex_);
  const Uses* newest = nullptr;
  for_each_input([&](const Uses& uses) {
    if (uses.writer < kComputeStreams && (newest == nullptr || uses.written > newest->written))
      newest = &uses;
  });
  // Sharing one stream keeps effects in the order of their control edges.
  const bool stateful = submission.node.primitive->traits.stateful;
  const Turn turn(*this, stateful ? 0 : streams_.choose(newest, submission.forks),
                  submission.forks);
  for_each_input([&](Uses& uses) { streams_.read(uses); });
  submission_ = &submission;
  enqueue();
}

// Within a process, NCCL may let one GPU use another's buffers directly.
void Gpu::open_to(int peer) {
  if (peer == index_ || peers_.contains(peer)) return;
  int reachable = 0;
  FRESHET_CUDA(cudaDeviceCanAccessPeer, &reachable, peer, index_);
  const cudaMemAccessDesc access{{cudaMemLocationTypeDevice, peer},
                                 cudaMemAccessFlagsProtReadWrite};
  if (reachable != 0) FRESHET_CUDA(cudaMemPoolSetAccess, pool_.get(), &access, 1);
  peers_.insert(peer);
}

std::vector<Tensor> Gpu::together(const std::vector<Tensor>& inputs,
                                  const std::function<void(const std::vector<Part>&)>& enqueue) {
  // All callers list their GPUs in one order, and whoever else takes two locks backs off.
  std::deque<Turn> turns;
  std::vector<Tensor> outputs;
  std::vector<Part> parts;
  for (const Tensor& input : inputs) {
    Gpu& gpu = static_cast<Gpu&>(*memory_of(input));
    turns.emplace_back(gpu, kCollectiveStream);
    for (const Tensor& other : inputs) gpu.open_to(static_cast<Gpu&>(*memory_of(other)).index_);
    gpu.streams_.read(*gpu.uses_of(input));
    outputs.push_back(gpu.allocate(input.dtype(), input.shape()));
    parts.push_back({gpu.current_stream(), raw<void>(input), raw<void>(outputs.back())});
  }
  enqueue(parts);
  return outputs;
}

void Gpu::overwrite(const Tensor& tensor) {
  if (Uses* uses = uses_of(tensor)) streams_.write(*uses);
}

}  // namespace cuda
}  // namespace freshet::internal
