// The kernels of every device, for the records that name them.
#pragma once

#include "ops/cpu/kernels.h"

#ifdef FRESHET_WITH_CUDA
#include "ops/cuda/kernels.h"
#define FRESHET_IF_CUDA(...) __VA_ARGS__
#else
#define FRESHET_IF_CUDA(...) nullptr
#endif

/// Declares the makers `cpu::name` and `cuda::name`, which ops/cpu/ and ops/cuda/ define.
#define FRESHET_KERNELS(name)         \
  namespace freshet::internal::cpu {  \
  Kernel name(const Signature& s);    \
  }                                   \
  namespace freshet::internal::cuda { \
  Kernel name(const Signature& s);    \
  }
