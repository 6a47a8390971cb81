// The kernels of every device, for the records that name them.
#pragma once

#include "ops/cpu/kernels.h"

#ifdef FRESHET_WITH_CUDA
#include "ops/cuda/kernels.h"
#define FRESHET_IF_CUDA(...) __VA_ARGS__
#else
#define FRESHET_IF_CUDA(...) nullptr
#endif
