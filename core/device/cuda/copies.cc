// A GPU's copies. Those of tensors go on its copy stream, and to and from the host through pinned
// memory.
#include <algorithm>

#include "core/device/cuda/gpu.h"
#include "core/device/cuda/status.h"
#include "core/tensor/storage.h"

namespace freshet::internal::cuda {
namespace {

void start_upload(const Tensor& staging, const Tensor& to, cudaStream_t stream) {
  FRESHET_CUDA(cudaMemcpyAsync, raw<void>(to), raw<void>(staging), staging.bytes().size(),
               cudaMemcpyHostToDevice, stream);
}

}  // namespace

class Gpu::Arrival final : public Storage {
 public:
  Arrival(Gpu& gpu, Tensor staging)
      : Storage(0),
        gpu_(gpu.shared_from_this()),
        ticket_(gpu.streams_.ticket()),
        staging_(std::move(staging)) {}
  bool has_arrived() override { return gpu_->has_copied(ticket_); }

 private:
  std::shared_ptr<Gpu> gpu_;
  Ticket ticket_;
  Tensor staging_;
};

bool Gpu::has_copied(Ticket ticket) {
  const std::scoped_lock lock(mutex_);
  select();
  for (; !copies_.empty() && copies_.front().ticket <= ticket; copies_.pop_front()) {
    const cudaError_t status = cudaEventQuery(copies_.front().done.get());
    if (status == cudaErrorNotReady) return false;
    check(status, "cudaEventQuery");
  }
  return true;
}

Tensor Gpu::stage(DType dtype, const Shape& shape) {
  const std::scoped_lock lock(mutex_);
  has_copied(streams_.ticket());  // which gives finished copies' buffers back
  return pinned_.allocate(dtype, shape);
}

Tensor Gpu::track(const Tensor& staging, const std::function<void()>& copy) {
  Event done = make_event();
  try {
    copy();
    FRESHET_CUDA(cudaEventRecord, done.get(), current_stream());
    copies_.push_back({streams_.ticket(), std::move(done), staging});
  } catch (...) {
    cudaStreamSynchronize(current_stream());  // nothing else would keep `staging` until then
    throw;
  }
  return TensorAccess::adopt(std::make_unique<Arrival>(*this, staging).release(),
                             raw<void>(staging), staging.dtype(), staging.shape());
}

void Gpu::send(std::span<const std::byte> bytes, const Tensor& to) {
  const Tensor staging = stage(u8, {std::ssize(bytes)});
  std::ranges::copy(bytes, raw<std::byte>(staging));
  track(staging, [&] { start_upload(staging, to, current_stream()); });
}

Tensor Gpu::upload(const Tensor& tensor) {
  stream();
  Tensor copy = borrow(tensor.dtype(), tensor.shape());
  streams_.write(*uses_of(copy));
  send(tensor.bytes(), copy);
  return copy;
}

Tensor Gpu::copy_in(const Tensor& tensor, bool is_brief) {
  if (Accelerator* peer = memory_of(tensor))
    return copy_from_peer(static_cast<Gpu&>(*peer), tensor);
  const Tensor staging = stage(tensor.dtype(), tensor.shape());
  std::ranges::copy(tensor.bytes(), raw<std::byte>(staging));  // which holds no lock
  const Turn turn(*this, kCopyStream);
  Tensor copy = is_brief ? counted(borrow(tensor.dtype(), tensor.shape()))
                         : allocate(tensor.dtype(), tensor.shape());
  streams_.write(*uses_of(copy));
  track(staging, [&] { start_upload(staging, copy, current_stream()); });
  return copy;
}

Tensor Gpu::copy_out(const Tensor& tensor) {
  const Tensor staging = stage(tensor.dtype(), tensor.shape());
  const Turn turn(*this, kCopyStream);
  streams_.read(*uses_of(tensor));
  return track(staging, [&] {
    FRESHET_CUDA(cudaMemcpyAsync, raw<void>(staging), raw<void>(tensor), tensor.bytes().size(),
                 cudaMemcpyDeviceToHost, current_stream());
  });
}

Tensor Gpu::fence() {
  const Turn turn(*this, kCopyStream);
  return track({}, [this] { streams_.join(); });
}

// The peer's copy stream does the work, so the source's uses stay on its own GPU. This one's copy
// stream waits for it, and so stands for the write.
Tensor Gpu::copy_from_peer(Gpu& peer, const Tensor& tensor) {
  const std::scoped_lock both(mutex_, peer.mutex_);
  const Turn here(*this, kCopyStream);
  Tensor copy = allocate(tensor.dtype(), tensor.shape());
  const Event allocated = make_event();
  FRESHET_CUDA(cudaEventRecord, allocated.get(), current_stream());
  const Turn there(peer, kCopyStream);
  const Event copied = make_event();
  peer.streams_.read(*peer.uses_of(tensor));
  FRESHET_CUDA(cudaStreamWaitEvent, peer.current_stream(), allocated.get(), 0);
  FRESHET_CUDA(cudaMemcpyPeerAsync, raw<void>(copy), index_, raw<void>(tensor), peer.index_,
               tensor.bytes().size(), peer.current_stream());
  try {
    FRESHET_CUDA(cudaEventRecord, copied.get(), peer.current_stream());
    select();
    FRESHET_CUDA(cudaStreamWaitEvent, current_stream(), copied.get(), 0);
  } catch (...) {
    cudaStreamSynchronize(peer.current_stream());  // or `copy` would be freed while it is written
    throw;
  }
  return copy;
}

}  // namespace freshet::internal::cuda
