// The only code that needs nvcc: the two kernels that run every functor, and atomics.
// The tests' emulator has a header of the same name, so that g++ can build the functors too.
#pragma once

#include <cstdint>

#include "core/device/cuda/status.h"
#include "core/tensor/portable.h"

namespace freshet::internal::cuda {

/// How a functor holds the address of GPU memory. `T` is const if it only reads.
template <class T>
using Ptr = T*;

constexpr int kBlock = 256;
/// On a multiprocessor. Unless it is told, ptxas spills registers to make room for more.
constexpr int kLeastBlocks = 2;

template <class F>
__global__ void __launch_bounds__(kBlock, kLeastBlocks)
    each_kernel(const __grid_constant__ F f, std::int64_t count) {
  const std::int64_t step = std::int64_t{gridDim.x} * kBlock;
  for (std::int64_t i = (std::int64_t{blockIdx.x} * kBlock) + threadIdx.x; i < count; i += step)
    f(i);
}

template <class F>
__global__ void __launch_bounds__(kBlock, kLeastBlocks)
    blocks_kernel(const __grid_constant__ F f, std::int64_t count) {
  __shared__ typename F::Shared shared;
  for (std::int64_t block = blockIdx.x; block < count; block += gridDim.x) {
    for (int phase = 0; phase < f.phases(); ++phase) {
      f(block, phase, static_cast<int>(threadIdx.x), shared);
      __syncthreads();
    }
  }
}

template <class F>
void start(void (*kernel)(F, std::int64_t), void* stream, unsigned grid, F f, std::int64_t count) {
  void* arguments[] = {&f, &count};
  FRESHET_CUDA(cudaLaunchKernel, reinterpret_cast<const void*>(kernel), dim3(grid), dim3(kBlock),
               arguments, 0, static_cast<cudaStream_t>(stream));
}

template <class F>
void start_each(void* stream, unsigned grid, const F& f, std::int64_t count) {
  start<F>(each_kernel<F>, stream, grid, f, count);
}

template <class F>
void start_blocks(void* stream, unsigned grid, const F& f, std::int64_t count) {
  start<F>(blocks_kernel<F>, stream, grid, f, count);
}

template <class T>
FRESHET_HD void atomic_add(T* target, T amount) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, std::int64_t>) {
    using Bits = unsigned long long;
    atomicAdd(reinterpret_cast<Bits*>(target), static_cast<Bits>(amount));
  } else {
    atomicAdd(target, amount);
  }
#else
  *target += amount;  // nvcc's host pass compiles this, and nothing calls it
#endif
}

/// Sets the flag, and gives whether this thread was the first to.
FRESHET_HD bool claim(int* flag) {
#ifdef __CUDA_ARCH__
  return atomicExch(flag, 1) == 0;
#else
  return *flag == 0;
#endif
}

}  // namespace freshet::internal::cuda
