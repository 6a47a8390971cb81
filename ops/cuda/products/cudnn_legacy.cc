// Convolution through cuDNN's legacy calls.
#include <cudnn.h>

#include "core/device/cuda/status.h"
#include "ops/cuda/kernels.h"
#include "ops/cuda/products/cudnn.h"

namespace freshet::internal::cuda {
namespace {

constexpr int kMostCandidates = 32;

template <class T>
using Owned = std::unique_ptr<T, cudnnStatus_t (*)(T*)>;

template <class T>
Owned<T> create(cudnnStatus_t (*make)(T**), cudnnStatus_t (*destroy)(T*)) {
  T* descriptor = nullptr;
  check_dnn(make(&descriptor), "creating a cuDNN descriptor");
  return {descriptor, destroy};
}

cudnnDataType_t data_type(DType dtype) {
  if (dtype == f16) return CUDNN_DATA_HALF;
  return dtype == bf16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT;
}

int narrow(std::int64_t size) { return static_cast<int>(size); }

Owned<cudnnTensorStruct> images(DType dtype, const Shape& nhwc) {
  Owned<cudnnTensorStruct> tensor =
      create(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  FRESHET_DNN(cudnnSetTensor4dDescriptor, tensor.get(), CUDNN_TENSOR_NHWC, data_type(dtype),
              narrow(nhwc[0]), narrow(nhwc[3]), narrow(nhwc[1]), narrow(nhwc[2]));
  return tensor;
}

struct Candidate {
  int algorithm;
  cudnnMathType_t math;
  bool deterministic;
};

/// FFT and Winograd algorithms lose digits of an f32.
bool is_transform(ConvPass pass, int algorithm) {
  if (pass == ConvPass::forward) return algorithm >= CUDNN_CONVOLUTION_FWD_ALGO_FFT;
  if (pass == ConvPass::image) return algorithm >= CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT;
  return algorithm >= CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT &&
         algorithm != CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3;
}

/// The usable results of one of cuDNN's three heuristics, best first.
template <class Result, class Query>
std::vector<Candidate> ask(std::string& refusal, const Query& query) {
  std::array<Result, kMostCandidates> results{};
  int count = 0;
  if (!is_accepted(query(&count, results.data()), "choosing a cuDNN algorithm", refusal)) return {};
  std::vector<Candidate> candidates;
  for (const Result& result : std::span(results).first(count)) {
    if (result.status != CUDNN_STATUS_SUCCESS) continue;
    candidates.push_back({result.algo, result.mathType, result.determinism == CUDNN_DETERMINISTIC});
  }
  return candidates;
}

struct Descriptors {
  std::vector<Candidate> candidates(cudnnHandle_t handle, ConvPass pass,
                                    std::string& refusal) const {
    if (pass == ConvPass::forward) {
      return ask<cudnnConvolutionFwdAlgoPerf_t>(refusal, [&](int* count, auto* results) {
        return cudnnGetConvolutionForwardAlgorithm_v7(handle, x.get(), w.get(), how.get(), y.get(),
                                                      kMostCandidates, count, results);
      });
    }
    if (pass == ConvPass::image) {
      return ask<cudnnConvolutionBwdDataAlgoPerf_t>(refusal, [&](int* count, auto* results) {
        return cudnnGetConvolutionBackwardDataAlgorithm_v7(
            handle, w.get(), y.get(), how.get(), x.get(), kMostCandidates, count, results);
      });
    }
    return ask<cudnnConvolutionBwdFilterAlgoPerf_t>(refusal, [&](int* count, auto* results) {
      return cudnnGetConvolutionBackwardFilterAlgorithm_v7(
          handle, x.get(), y.get(), how.get(), w.get(), kMostCandidates, count, results);
    });
  }

  cudnnStatus_t workspace_size(cudnnHandle_t handle, ConvPass pass, int algorithm,
                               std::size_t* bytes) const {
    if (pass == ConvPass::forward) {
      return cudnnGetConvolutionForwardWorkspaceSize(
          handle, x.get(), w.get(), how.get(), y.get(),
          static_cast<cudnnConvolutionFwdAlgo_t>(algorithm), bytes);
    }
    if (pass == ConvPass::image) {
      return cudnnGetConvolutionBackwardDataWorkspaceSize(
          handle, w.get(), y.get(), how.get(), x.get(),
          static_cast<cudnnConvolutionBwdDataAlgo_t>(algorithm), bytes);
    }
    return cudnnGetConvolutionBackwardFilterWorkspaceSize(
        handle, x.get(), y.get(), how.get(), w.get(),
        static_cast<cudnnConvolutionBwdFilterAlgo_t>(algorithm), bytes);
  }

  cudnnStatus_t convolve(cudnnHandle_t handle, ConvPass pass, int algorithm, const Factors& factors,
                         void* scratch, std::size_t bytes, const ConvArrays& arrays) const {
    const auto [image, filter, output] = arrays;
    if (pass == ConvPass::forward) {
      return cudnnConvolutionForward(handle, factors.alpha(), x.get(), image, w.get(), filter,
                                     how.get(), static_cast<cudnnConvolutionFwdAlgo_t>(algorithm),
                                     scratch, bytes, factors.beta(), y.get(), output);
    }
    if (pass == ConvPass::image) {
      return cudnnConvolutionBackwardData(handle, factors.alpha(), w.get(), filter, y.get(), output,
                                          how.get(),
                                          static_cast<cudnnConvolutionBwdDataAlgo_t>(algorithm),
                                          scratch, bytes, factors.beta(), x.get(), image);
    }
    return cudnnConvolutionBackwardFilter(handle, factors.alpha(), x.get(), image, y.get(), output,
                                          how.get(),
                                          static_cast<cudnnConvolutionBwdFilterAlgo_t>(algorithm),
                                          scratch, bytes, factors.beta(), w.get(), filter);
  }

  Owned<cudnnTensorStruct> x;
  Owned<cudnnTensorStruct> y;
  Owned<cudnnFilterStruct> w = create(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
  Owned<cudnnConvolutionStruct> how =
      create(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);
};

std::shared_ptr<Descriptors> describe(const Window& window, DType dtype) {
  auto all = std::make_shared<Descriptors>(
      Descriptors{images(dtype, window.image()), images(dtype, window.output())});
  const Slide& rows = window.rows;
  const Slide& columns = window.columns;
  FRESHET_DNN(cudnnSetFilter4dDescriptor, all->w.get(), data_type(dtype), CUDNN_TENSOR_NHWC,
              narrow(window.output_channels), narrow(window.input_channels / window.groups),
              narrow(rows.window), narrow(columns.window));
  FRESHET_DNN(cudnnSetConvolution2dDescriptor, all->how.get(), narrow(rows.before),
              narrow(columns.before), narrow(rows.stride), narrow(columns.stride),
              narrow(rows.dilation), narrow(columns.dilation), CUDNN_CROSS_CORRELATION,
              CUDNN_DATA_FLOAT);
  FRESHET_DNN(cudnnSetConvolutionGroupCount, all->how.get(), narrow(window.groups));
  return all;
}

}  // namespace

Candidates legacy_engines(cudnnHandle_t handle, const ConvProblem& problem, std::string& refusal) {
  const std::shared_ptr<Descriptors> all = describe(problem.window, problem.dtype);
  const ConvPass pass = problem.pass;
  const Factors factors(problem.dtype, problem.adds ? 1 : 0);
  // The default math allows TF32.
  cudnnMathType_t wanted = problem.allows_tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH;
  if (problem.dtype != f32) wanted = CUDNN_TENSOR_OP_MATH;
  FRESHET_DNN(cudnnSetConvolutionMathType, all->how.get(), wanted);
  Candidates candidates;
  for (Candidate candidate : all->candidates(handle, pass, refusal)) {
    if (problem.is_deterministic && !candidate.deterministic) continue;
    if (wanted == CUDNN_FMA_MATH && is_transform(pass, candidate.algorithm)) continue;
    if (problem.dtype == f32)
      candidate.math = wanted;  // its own could round further than was allowed
    candidates.emplace_back([=, &refusal]() -> Engine {
      FRESHET_DNN(cudnnSetConvolutionMathType, all->how.get(), candidate.math);
      std::size_t bytes = 0;
      if (!is_accepted(all->workspace_size(handle, pass, candidate.algorithm, &bytes),
                       "sizing a cuDNN workspace", refusal))
        return {};
      return {bytes, [=](cudnnHandle_t on, void* scratch, const ConvArrays& arrays) {
                return all->convolve(on, pass, candidate.algorithm, factors, scratch, bytes,
                                     arrays);
              }};
    });
  }
  return candidates;
}

}  // namespace freshet::internal::cuda
