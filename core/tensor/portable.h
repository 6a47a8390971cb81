// Marks the functions that both CPU and CUDA kernels call.
#pragma once

#ifdef __CUDACC__
#define FRESHET_HD __host__ __device__ __forceinline__
#else
#define FRESHET_HD inline
#endif
