// The emulated cuDNN: its handles and convolutions. The descriptors are the real library's.
#include <cudnn.h>

#include <algorithm>
#include <array>

#include "tests/cuda/emulator/machine.h"
#include "tests/cuda/emulator/matrices.h"

struct cudnnContext {
  int device;
  cudaStream_t stream = nullptr;
};

using namespace emulator;

namespace {

using Index = std::int64_t;
/// The array that a pass writes.
enum Array : std::uint8_t { kX, kW, kY };

template <class Body>
cudnnStatus_t dnn_call(const char* name, const Body& body) {
  return call(name, CUDNN_STATUS_EXECUTION_FAILED, CUDNN_STATUS_BAD_PARAM, body);
}

struct Sizes {
  int n;
  int c;
  int h;
  int w;

  Index count() const { return Index{n} * c * h * w; }
};

Sizes sizes_of(cudnnTensorDescriptor_t tensor, cudnnDataType_t wanted) {
  cudnnDataType_t type{};
  Sizes s{};
  Sizes step{};
  demand(cudnnGetTensor4dDescriptor(tensor, &type, &s.n, &s.c, &s.h, &s.w, &step.n, &step.c,
                                    &step.h, &step.w) == CUDNN_STATUS_SUCCESS,
         "a tensor descriptor is not set");
  demand(type == wanted, "the data types differ");
  demand(s.count() < Index{1} << 31U, "a tensor has 2^31 elements or more");
  demand(step.c == 1 && step.w == s.c && step.h == s.w * s.c && step.n == s.h * s.w * s.c,
         "only packed NHWC is emulated");
  return s;
}

struct Problem {
  Problem(cudnnHandle_t handle, Array result, cudnnTensorDescriptor_t x_desc,
          cudnnFilterDescriptor_t w_desc, cudnnConvolutionDescriptor_t how,
          cudnnTensorDescriptor_t y_desc)
      : result(result) {
    demand(handle->device == Machine::current_device(), "the handle is not of the current device");
    cudnnDataType_t type{};
    cudnnDataType_t compute{};
    cudnnTensorFormat_t format{};
    cudnnConvolutionMode_t mode{};
    Sizes expected{};
    const std::array statuses{
        cudnnGetFilter4dDescriptor(w_desc, &type, &format, &w.n, &w.c, &w.h, &w.w),
        cudnnGetConvolution2dDescriptor(how, pad.data(), &pad[1], stride.data(), &stride[1],
                                        dilation.data(), &dilation[1], &mode, &compute),
        cudnnGetConvolutionGroupCount(how, &groups), cudnnGetConvolutionMathType(how, &math),
        cudnnGetConvolution2dForwardOutputDim(how, x_desc, w_desc, &expected.n, &expected.c,
                                              &expected.h, &expected.w)};
    demand(std::ranges::max(statuses) == CUDNN_STATUS_SUCCESS, "cuDNN refuses the descriptors");
    x = sizes_of(x_desc, type);
    y = sizes_of(y_desc, type);
    demand(y.n == expected.n && y.c == expected.c && y.h == expected.h && y.w == expected.w,
           "the output's sizes do not follow from the others");
    demand(x.c == w.c * groups && w.n % groups == 0, "the channels do not fit the groups");
    demand(format == CUDNN_TENSOR_NHWC && mode == CUDNN_CROSS_CORRELATION,
           "only NHWC cross-correlation is emulated");
    demand(compute == CUDNN_DATA_FLOAT && type != CUDNN_DATA_DOUBLE,
           "the compute type must be float");
    dtype = type == CUDNN_DATA_HALF ? freshet::f16 : freshet::bf16;
    if (type == CUDNN_DATA_FLOAT) dtype = freshet::f32;
  }

  // Of each pass's algorithms, number 2 never works, 3 refuses only when it is run, and only 0 of a
  // gradient uses atomics.
  static bool works(int algorithm) { return algorithm != 2; }
  bool repeats(int algorithm) const { return result == kY || algorithm != 0; }
  std::size_t workspace(int algorithm) const {
    return algorithm == 1 ? (w.count() * 4) + (math == CUDNN_TENSOR_OP_MATH ? 512 : 0) : 0;
  }

  /// Calls `pair(at in the patches, at in x)` for each run of a group's channels that a tap reads.
  template <class F>
  void for_each_tap(Index image, Index group, const F& pair) const {
    Index at = 0;
    for (Index pixel = 0; pixel < Index{y.h} * y.w; ++pixel) {
      for (Index tap = 0; tap < Index{w.h} * w.w; ++tap, at += w.c) {
        const Index row = (pixel / y.w * stride[0]) + (tap / w.w * dilation[0]) - pad[0];
        const Index column = (pixel % y.w * stride[1]) + (tap % w.w * dilation[1]) - pad[1];
        if (row < 0 || row >= x.h || column < 0 || column >= x.w) continue;
        pair(at, (((((image * x.h) + row) * x.w) + column) * x.c) + (group * w.c));
      }
    }
  }

  /// One image and group, as a product with the matrix of its patches.
  void compute(std::array<std::vector<float>, 3>& arrays, Index image, Index group) const {
    const Index pixels = Index{y.h} * y.w;
    const Index taps = Index{w.h} * w.w * w.c;
    const Index outputs = w.n / groups;
    float* in = arrays[kX].data();
    float* filter = arrays[kW].data() + (group * outputs * taps);
    float* out = arrays[kY].data() + (image * pixels * y.c) + (group * outputs);
    std::vector<float> patches(pixels * taps);
    if (result == kX) {
      add_product(pixels, taps, outputs, {out, y.c, 1}, {filter, taps, 1}, patches.data(), taps);
      return for_each_tap(image, group, [&](Index at, Index to) {
        for (Index i = 0; i < w.c; ++i) in[to + i] += patches[at + i];
      });
    }
    for_each_tap(image, group,
                 [&](Index at, Index from) { std::copy_n(in + from, w.c, &patches[at]); });
    if (result == kY)
      return add_product(pixels, outputs, taps, {patches.data(), taps, 1}, {filter, 1, taps}, out,
                         y.c);
    add_product(outputs, taps, pixels, {out, 1, y.c}, {patches.data(), taps, 1}, filter, taps);
  }

  void run(const std::array<Region, 3>& regions, float alpha, float beta, unsigned noise) const {
    const std::array counts{x.count(), w.count(), y.count()};
    const bool tf32 = dtype == freshet::f32 && math != CUDNN_FMA_MATH;
    std::array<std::vector<float>, 3> arrays;
    for (const Array k : {kX, kW, kY}) {
      arrays[k] = k == result ? std::vector<float>(counts[k])
                              : widened<float>(regions[k].data(), dtype, counts[k], tf32);
    }
    for (Index i = 0; i < Index{x.n} * groups; ++i) compute(arrays, i / groups, i % groups);
    if (noise != 0) arrays[result][noise % counts[result]] *= 1 + 0x1p-23F;
    blend<float>(regions[result].data(), dtype, arrays[result], alpha, beta);
  }

  Array result;
  Sizes x{};
  Sizes w{};
  Sizes y{};
  std::array<int, 2> pad{};
  std::array<int, 2> stride{};
  std::array<int, 2> dilation{};
  int groups = 0;
  cudnnMathType_t math{};
  freshet::DType dtype;
};

template <class Result>
cudnnStatus_t suggest(const Machine& machine, const Problem& problem, int requested, int* returned,
                      Result* results) {
  if (!machine.settings.has_convolutions) return CUDNN_STATUS_NOT_SUPPORTED;
  if (machine.settings.heuristic_status != 0)
    return static_cast<cudnnStatus_t>(machine.settings.heuristic_status);
  // Which comes first depends on the problem, so that each is used. The math is not what was set.
  const std::array order =
      problem.w.count() % 2 == 0 ? std::array{2, 3, 0, 1} : std::array{1, 2, 0, 3};
  *returned = std::min(requested, 4);
  for (int i = 0; i < *returned; ++i) {
    results[i] = {};
    results[i].algo = static_cast<decltype(Result::algo)>(order[i]);
    results[i].status =
        Problem::works(order[i]) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
    results[i].determinism =
        problem.repeats(order[i]) ? CUDNN_DETERMINISTIC : CUDNN_NON_DETERMINISTIC;
    results[i].mathType = order[i] == 1 ? CUDNN_TENSOR_OP_MATH : CUDNN_DEFAULT_MATH;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t measure(const Problem& problem, int algorithm, std::size_t* bytes) {
  demand(Problem::works(algorithm), "the heuristic said that this algorithm fails");
  *bytes = problem.workspace(algorithm);
  return CUDNN_STATUS_SUCCESS;
}

struct Call {
  int algorithm;
  void* workspace;
  std::size_t workspace_bytes;
  const void* alpha;
  const void* beta;
  std::array<const void*, 3> arrays;
};

cudnnStatus_t convolve(Machine& machine, cudnnHandle_t handle, const Problem& problem,
                       const Call& call) {
  CUstream_st& stream = Machine::usable(handle->stream);
  demand(Problem::works(call.algorithm), "the heuristic said that this algorithm fails");
  if (call.algorithm == 3) return CUDNN_STATUS_NOT_SUPPORTED;
  demand(call.workspace_bytes >= problem.workspace(call.algorithm), "the workspace is too small");
  if (call.workspace_bytes > 0) machine.access(stream, call.workspace, call.workspace_bytes, true);
  const std::array counts{problem.x.count(), problem.w.count(), problem.y.count()};
  std::array<Region, 3> regions;
  for (const Array k : {kX, kW, kY}) {
    demand(reinterpret_cast<std::uintptr_t>(call.arrays[k]) % 16 == 0,
           "an array is not aligned to 16 bytes");
    regions[k] = machine.access(stream, call.arrays[k], counts[k] * size_of(problem.dtype),
                                k == problem.result);
  }
  const unsigned noise = problem.repeats(call.algorithm) ? 0 : machine.random() | 1U;
  machine.enqueue(stream, {Operation::Kind::kernel,
                           [=, alpha = *static_cast<const float*>(call.alpha),
                            beta = *static_cast<const float*>(call.beta)] {
                             problem.run(regions, alpha, beta, noise);
                           },
                           {},
                           {},
                           true});
  return CUDNN_STATUS_SUCCESS;
}

using Handle = cudnnHandle_t;
using Tensor = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
using How = cudnnConvolutionDescriptor_t;

}  // namespace

std::size_t cudnnGetCudartVersion() {
  const std::scoped_lock lock(Machine::get().mutex);
  const int version = Machine::get().settings.cudnn_runtime;
  return version != 0 ? version : CUDART_VERSION;
}

cudnnStatus_t cudnnCreate(Handle* handle) {
  return dnn_call(__func__, [&](Machine& machine) {
    demand(machine.counts["cublasCreate_v2"] > 0,
           "cuDNN aborts if it cannot find cuBLAS, so load that first");
    *handle = new cudnnContext{Machine::current_device()};
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnDestroy(Handle handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(Handle handle, cudaStream_t streamId) {
  return dnn_call(__func__, [&](Machine&) {
    handle->stream = &Machine::usable(streamId);
    return CUDNN_STATUS_SUCCESS;
  });
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each array has one name here

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(Handle handle, Tensor x, Filter w, How how,
                                                     Tensor y, int requested, int* returned,
                                                     cudnnConvolutionFwdAlgoPerf_t* results) {
  return dnn_call(__func__, [&](Machine& machine) {
    return suggest(machine, {handle, kY, x, w, how, y}, requested, returned, results);
  });
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(
    Handle handle, Filter w, Tensor y, How how, Tensor x, int requested, int* returned,
    cudnnConvolutionBwdDataAlgoPerf_t* results) {
  return dnn_call(__func__, [&](Machine& machine) {
    return suggest(machine, {handle, kX, x, w, how, y}, requested, returned, results);
  });
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(
    Handle handle, Tensor x, Tensor y, How how, Filter w, int requested, int* returned,
    cudnnConvolutionBwdFilterAlgoPerf_t* results) {
  return dnn_call(__func__, [&](Machine& machine) {
    return suggest(machine, {handle, kW, x, w, how, y}, requested, returned, results);
  });
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(Handle handle, Tensor x, Filter w, How how,
                                                      Tensor y, cudnnConvolutionFwdAlgo_t algo,
                                                      std::size_t* bytes) {
  return dnn_call(__func__,
                  [&](Machine&) { return measure({handle, kY, x, w, how, y}, algo, bytes); });
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(Handle handle, Filter w, Tensor y,
                                                           How how, Tensor x,
                                                           cudnnConvolutionBwdDataAlgo_t algo,
                                                           std::size_t* bytes) {
  return dnn_call(__func__,
                  [&](Machine&) { return measure({handle, kX, x, w, how, y}, algo, bytes); });
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(Handle handle, Tensor x, Tensor y,
                                                             How how, Filter w,
                                                             cudnnConvolutionBwdFilterAlgo_t algo,
                                                             std::size_t* bytes) {
  return dnn_call(__func__,
                  [&](Machine&) { return measure({handle, kW, x, w, how, y}, algo, bytes); });
}

cudnnStatus_t cudnnConvolutionForward(Handle handle, const void* alpha, Tensor x,
                                      const void* x_data, Filter w, const void* w_data, How how,
                                      cudnnConvolutionFwdAlgo_t algo, void* workspace,
                                      std::size_t bytes, const void* beta, Tensor y, void* y_data) {
  return dnn_call(__func__, [&](Machine& machine) {
    return convolve(machine, handle, {handle, kY, x, w, how, y},
                    {algo, workspace, bytes, alpha, beta, {x_data, w_data, y_data}});
  });
}

cudnnStatus_t cudnnConvolutionBackwardData(Handle handle, const void* alpha, Filter w,
                                           const void* w_data, Tensor y, const void* y_data,
                                           How how, cudnnConvolutionBwdDataAlgo_t algo,
                                           void* workspace, std::size_t bytes, const void* beta,
                                           Tensor x, void* x_data) {
  return dnn_call(__func__, [&](Machine& machine) {
    return convolve(machine, handle, {handle, kX, x, w, how, y},
                    {algo, workspace, bytes, alpha, beta, {x_data, w_data, y_data}});
  });
}

cudnnStatus_t cudnnConvolutionBackwardFilter(Handle handle, const void* alpha, Tensor x,
                                             const void* x_data, Tensor y, const void* y_data,
                                             How how, cudnnConvolutionBwdFilterAlgo_t algo,
                                             void* workspace, std::size_t bytes, const void* beta,
                                             Filter w, void* w_data) {
  return dnn_call(__func__, [&](Machine& machine) {
    return convolve(machine, handle, {handle, kW, x, w, how, y},
                    {algo, workspace, bytes, alpha, beta, {x_data, w_data, y_data}});
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
