// The CUDA device: its stream-ordered memory, its submissions and its copies.
#pragma once

#include <any>
#include <mutex>
#include <set>

#include "core/device/cuda/current.h"
#include "core/device/cuda/streams.h"
#include "core/device/device.h"
#include "core/device/memory_pool.h"

namespace freshet::internal::cuda {

/// Each session has its own. One lock serializes all calls. They wait for the hardware only to take
/// or give back pinned memory, or when memory runs out, and leave its device as the current one.
class Gpu final : public Accelerator, public std::enable_shared_from_this<Gpu> {
 public:
  Gpu(int index, const DeviceOptions& options);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  Gpu(Gpu&&) = delete;
  Gpu& operator=(Gpu&&) = delete;
  ~Gpu() override;

  Tensor allocate(DType dtype, const Shape& shape) override;
  void trim() override;
  MemoryStats memory() const override;
  void reset_peak_memory() override;

  void submit(const Submission& submission, const std::function<void()>& enqueue) override;
  void overwrite(const Tensor& tensor) override;
  void* stream() override { return current_stream(); }
  std::unique_ptr<Stamp> stamp() override { return streams_.stamp(); }
  Tensor copy_in(const Tensor& tensor) override;
  Tensor copy_out(const Tensor& tensor) override;
  Tensor fence() override;

  /// One GPU's share of a collective.
  struct Part {
    cudaStream_t stream;
    const void* input;
    void* output;
  };
  /// Calls `enqueue` once for the collective streams of different GPUs, which hold one input each.
  /// Gives outputs like those inputs.
  static std::vector<Tensor> together(const std::vector<Tensor>& inputs,
                                      const std::function<void(const std::vector<Part>&)>& enqueue);

 private:
  class Buffer;
  class Arrival;
  class Turn;

  friend const DeviceOptions& current_options(const KernelContext& c);
  friend const Node* current_node(const KernelContext& c);
  friend Fault* fault_note(const KernelContext& c);
  friend cublasContext* blas_handle(const KernelContext& c);
  friend cudnnContext* dnn_handle(const KernelContext& c);
  friend void* workspace(const KernelContext& c, std::size_t bytes);
  friend std::map<std::string, std::any>& choices(const KernelContext& c);

  /// What one compute stream has to itself; each part is made when it is first asked for.
  struct Tools {
    std::shared_ptr<cublasContext> blas;
    std::shared_ptr<cudnnContext> dnn;
    void* workspace = nullptr;
    std::size_t workspace_bytes = 0;
  };
  /// Work on the copy stream that the host must see finish, and the pinned memory that it uses.
  struct Copy {
    Ticket ticket;
    Event done;
    Tensor staging;
  };

  /// It comes before any call: a thread that has no device yet would start one on gpu:0, which
  /// takes hundreds of megabytes there and may be another process's.
  void select() const;
  cudaStream_t current_stream() { return streams_.handle(streams_.current()); }
  std::size_t reserved() const;
  void* take(std::size_t bytes);
  void free(const Buffer& buffer) noexcept;
  Uses* uses_of(const Tensor& tensor) const;
  void open_to(int peer);

  Tensor stage(DType dtype, const Shape& shape);
  /// Enqueues `copy`, and keeps `staging` until it is done. It gives that as a tensor to await.
  Tensor track(const Tensor& staging, const std::function<void()>& copy);
  /// Whether the copy stream has finished that ticket.
  bool has_copied(Ticket ticket);
  Tensor copy_from_peer(Gpu& peer, const Tensor& tensor);

  int index_;
  DeviceOptions options_;
  /// Recursive, since a tensor may be freed in a submission.
  mutable std::recursive_mutex mutex_;
  std::unique_ptr<CUmemPoolHandle_st, decltype(&cudaMemPoolDestroy)> pool_{nullptr, nullptr};
  std::set<int> peers_;
  MemoryStats stats_;
  std::size_t recent_peak_ = 0;
  Streams streams_;
  std::array<Tools, kComputeStreams> tools_;
  const Submission* submission_ = nullptr;
  std::map<std::string, std::any> choices_;

  MemoryPool pinned_;
  std::deque<Copy> copies_;  // oldest first
};

/// One ticket's work on one stream, under the GPU's lock.
class Gpu::Turn {
 public:
  Turn(Gpu& gpu, int stream, bool forks = false) : lock_(gpu.mutex_), streams_(gpu.streams_) {
    gpu.select();
    streams_.begin(stream, forks);
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  Turn(Turn&&) = delete;
  Turn& operator=(Turn&&) = delete;
  ~Turn() { streams_.end(); }

 private:
  std::scoped_lock<std::recursive_mutex> lock_;
  Streams& streams_;
};

}  // namespace freshet::internal::cuda
