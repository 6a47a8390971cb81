// The one wrapper around cuDNN's convolutions.
#include "ops/cuda/cudnn.h"

#include <cudnn.h>

#include "core/message.h"
#include "ops/cuda/kernels.h"
#include "runtime/cuda/current.h"
#include "runtime/cuda/status.h"

namespace freshet::internal::cuda {
namespace {

constexpr std::size_t kMostWorkspace = std::size_t{1} << 30U;
constexpr std::size_t kMostChoices = 4096;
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

bool is_unsupported(cudnnStatus_t status) {
  return status / 1000 == CUDNN_STATUS_NOT_SUPPORTED / 1000;
}

struct Candidate {
  int algorithm;
  cudnnMathType_t math;
  bool deterministic;
};

/// The usable results of one of cuDNN's three heuristics, best first.
template <class Result, class Query>
std::vector<Candidate> ask(const Query& query) {
  std::array<Result, kMostCandidates> results{};
  int count = 0;
  const cudnnStatus_t status = query(&count, results.data());
  if (is_unsupported(status)) return {};
  check_dnn(status, "choosing a cuDNN algorithm");
  std::vector<Candidate> candidates;
  for (const Result& result : std::span(results).first(count)) {
    if (result.status != CUDNN_STATUS_SUCCESS) continue;
    candidates.push_back({result.algo, result.mathType, result.determinism == CUDNN_DETERMINISTIC});
  }
  return candidates;
}

}  // namespace

struct Cudnn::Descriptors {
  std::vector<Candidate> candidates(cudnnHandle_t handle, ConvPass pass) const {
    if (pass == ConvPass::forward) {
      return ask<cudnnConvolutionFwdAlgoPerf_t>([&](int* count, auto* results) {
        return cudnnGetConvolutionForwardAlgorithm_v7(handle, x.get(), w.get(), how.get(), y.get(),
                                                      kMostCandidates, count, results);
      });
    }
    if (pass == ConvPass::image) {
      return ask<cudnnConvolutionBwdDataAlgoPerf_t>([&](int* count, auto* results) {
        return cudnnGetConvolutionBackwardDataAlgorithm_v7(
            handle, w.get(), y.get(), how.get(), x.get(), kMostCandidates, count, results);
      });
    }
    return ask<cudnnConvolutionBwdFilterAlgoPerf_t>([&](int* count, auto* results) {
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

  Owned<cudnnTensorStruct> x;
  Owned<cudnnTensorStruct> y;
  Owned<cudnnFilterStruct> w = create(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
  Owned<cudnnConvolutionStruct> how =
      create(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);
};

Cudnn::Cudnn(ConvPass pass, const Window& window, DType dtype)
    : pass_(pass),
      dtype_(dtype),
      descriptors_(std::make_shared<Descriptors>(
          Descriptors{images(dtype, window.image()), images(dtype, window.output())})) {
  const Slide& rows = window.rows;
  const Slide& columns = window.columns;
  FRESHET_DNN(cudnnSetFilter4dDescriptor, descriptors_->w.get(), data_type(dtype),
              CUDNN_TENSOR_NHWC, narrow(window.output_channels),
              narrow(window.input_channels / window.groups), narrow(rows.window),
              narrow(columns.window));
  FRESHET_DNN(cudnnSetConvolution2dDescriptor, descriptors_->how.get(), narrow(rows.before),
              narrow(columns.before), narrow(rows.stride), narrow(columns.stride),
              narrow(rows.dilation), narrow(columns.dilation), CUDNN_CROSS_CORRELATION,
              CUDNN_DATA_FLOAT);
  FRESHET_DNN(cudnnSetConvolutionGroupCount, descriptors_->how.get(), narrow(window.groups));
}

bool Cudnn::choose(const KernelContext& c) {
  cudnnHandle_t handle = dnn_handle(c);
  const SessionOptions& options = current_options(c);
  // The default math allows TF32.
  cudnnMathType_t wanted = options.tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH;
  if (dtype_ != f32) wanted = CUDNN_TENSOR_OP_MATH;
  FRESHET_DNN(cudnnSetConvolutionMathType, descriptors_->how.get(), wanted);
  for (const Candidate& candidate : descriptors_->candidates(handle, pass_)) {
    if (options.deterministic && !candidate.deterministic) continue;
    // For f32, a candidate's own math could round the inputs further than was allowed.
    FRESHET_DNN(cudnnSetConvolutionMathType, descriptors_->how.get(),
                dtype_ == f32 ? wanted : candidate.math);
    algorithm_ = candidate.algorithm;
    const cudnnStatus_t status =
        descriptors_->workspace_size(handle, pass_, algorithm_, &workspace_bytes_);
    if (is_unsupported(status)) continue;
    check_dnn(status, "sizing a cuDNN workspace");
    if (workspace_bytes_ <= kMostWorkspace) return true;
  }
  return false;
}

std::shared_ptr<const Cudnn> Cudnn::find(const KernelContext& c, ConvPass pass,
                                         const Window& window, DType dtype) {
  static_assert(std::has_unique_object_representations_v<Window>);
  std::string key(reinterpret_cast<const char*>(&window), sizeof(window));
  key += {static_cast<char>(pass), static_cast<char>(dtype)};
  std::map<std::string, std::any>& known = choices(c);
  if (const auto found = known.find(key); found != known.end())
    return std::any_cast<std::shared_ptr<const Cudnn>>(found->second);
  auto made = std::make_shared<Cudnn>(pass, window, dtype);
  if (!made->choose(c)) made = nullptr;
  if (known.size() == kMostChoices) known.clear();
  known[key] = std::shared_ptr<const Cudnn>(made);
  return made;
}

void Cudnn::run(const KernelContext& c, void* image, void* filter, void* output, bool adds) const {
  const auto& [x, y, w, how] = *descriptors_;
  cudnnHandle_t handle = dnn_handle(c);
  void* scratch = workspace(c, workspace_bytes_);
  const Factors factors(dtype_, adds ? 1 : 0);
  if (pass_ == ConvPass::forward) {
    FRESHET_DNN(cudnnConvolutionForward, handle, factors.alpha(), x.get(), image, w.get(), filter,
                how.get(), static_cast<cudnnConvolutionFwdAlgo_t>(algorithm_), scratch,
                workspace_bytes_, factors.beta(), y.get(), output);
  } else if (pass_ == ConvPass::image) {
    FRESHET_DNN(cudnnConvolutionBackwardData, handle, factors.alpha(), w.get(), filter, y.get(),
                output, how.get(), static_cast<cudnnConvolutionBwdDataAlgo_t>(algorithm_), scratch,
                workspace_bytes_, factors.beta(), x.get(), image);
  } else {
    FRESHET_DNN(cudnnConvolutionBackwardFilter, handle, factors.alpha(), x.get(), image, y.get(),
                output, how.get(), static_cast<cudnnConvolutionBwdFilterAlgo_t>(algorithm_),
                scratch, workspace_bytes_, factors.beta(), w.get(), filter);
  }
}

}  // namespace freshet::internal::cuda
