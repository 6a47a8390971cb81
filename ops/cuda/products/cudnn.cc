// The one wrapper around cuDNN's convolutions.
#include "ops/cuda/products/cudnn.h"

#include <cudnn.h>

#include "core/device/cuda/current.h"
#include "core/device/cuda/status.h"
#include "core/tensor/message.h"
#include "ops/cuda/kernels.h"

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
  return status / 1000 == CUDNN_STATUS_NOT_SUPPORTED / 1000 ||
         status / 1000 == CUDNN_STATUS_BAD_PARAM / 1000;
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

struct Cudnn::State {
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

  cudnnStatus_t convolve(cudnnHandle_t handle, ConvPass pass, const Factors& factors, void* scratch,
                         void* image, void* filter, void* output) const {
    const int algorithm = left.front().algorithm;
    if (pass == ConvPass::forward) {
      return cudnnConvolutionForward(handle, factors.alpha(), x.get(), image, w.get(), filter,
                                     how.get(), static_cast<cudnnConvolutionFwdAlgo_t>(algorithm),
                                     scratch, *bytes, factors.beta(), y.get(), output);
    }
    if (pass == ConvPass::image) {
      return cudnnConvolutionBackwardData(handle, factors.alpha(), w.get(), filter, y.get(), output,
                                          how.get(),
                                          static_cast<cudnnConvolutionBwdDataAlgo_t>(algorithm),
                                          scratch, *bytes, factors.beta(), x.get(), image);
    }
    return cudnnConvolutionBackwardFilter(handle, factors.alpha(), x.get(), image, y.get(), output,
                                          how.get(),
                                          static_cast<cudnnConvolutionBwdFilterAlgo_t>(algorithm),
                                          scratch, *bytes, factors.beta(), w.get(), filter);
  }

  /// Sets the best candidate up, unless it is. False if it turns out to be of no use.
  bool prepare(cudnnHandle_t handle, ConvPass pass) {
    if (bytes) return true;
    FRESHET_DNN(cudnnSetConvolutionMathType, how.get(), left.front().math);
    std::size_t wanted = 0;
    const cudnnStatus_t status = workspace_size(handle, pass, left.front().algorithm, &wanted);
    if (is_unsupported(status)) return false;
    check_dnn(status, "sizing a cuDNN workspace");
    if (wanted <= kMostWorkspace) bytes = wanted;
    return bytes.has_value();
  }

  Owned<cudnnTensorStruct> x;
  Owned<cudnnTensorStruct> y;
  Owned<cudnnFilterStruct> w = create(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
  Owned<cudnnConvolutionStruct> how =
      create(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);
  /// The candidates that have not been refused, best first, and the workspace of that one.
  std::vector<Candidate> left{};
  std::optional<std::size_t> bytes{};
};

Cudnn::Cudnn(const KernelContext& c, ConvPass pass, const Window& window, DType dtype)
    : pass_(pass),
      dtype_(dtype),
      state_(std::make_shared<State>(
          State{images(dtype, window.image()), images(dtype, window.output())})) {
  const Slide& rows = window.rows;
  const Slide& columns = window.columns;
  FRESHET_DNN(cudnnSetFilter4dDescriptor, state_->w.get(), data_type(dtype), CUDNN_TENSOR_NHWC,
              narrow(window.output_channels), narrow(window.input_channels / window.groups),
              narrow(rows.window), narrow(columns.window));
  FRESHET_DNN(cudnnSetConvolution2dDescriptor, state_->how.get(), narrow(rows.before),
              narrow(columns.before), narrow(rows.stride), narrow(columns.stride),
              narrow(rows.dilation), narrow(columns.dilation), CUDNN_CROSS_CORRELATION,
              CUDNN_DATA_FLOAT);
  FRESHET_DNN(cudnnSetConvolutionGroupCount, state_->how.get(), narrow(window.groups));

  // The default math allows TF32.
  cudnnMathType_t wanted = allows_tf32(c) ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH;
  if (dtype != f32) wanted = CUDNN_TENSOR_OP_MATH;
  FRESHET_DNN(cudnnSetConvolutionMathType, state_->how.get(), wanted);
  for (Candidate candidate : state_->candidates(dnn_handle(c), pass)) {
    if (is_deterministic(c) && !candidate.deterministic) continue;
    if (wanted == CUDNN_FMA_MATH && is_transform(pass, candidate.algorithm)) continue;
    if (dtype == f32) candidate.math = wanted;  // its own could round further than was allowed
    state_->left.push_back(candidate);
  }
}

std::shared_ptr<Cudnn> Cudnn::find(const KernelContext& c, ConvPass pass, const Window& window,
                                   DType dtype) {
  static_assert(std::has_unique_object_representations_v<Window>);
  std::string key(reinterpret_cast<const char*>(&window), sizeof(window));
  key += {static_cast<char>(pass), static_cast<char>(dtype), static_cast<char>(is_deterministic(c)),
          static_cast<char>(allows_tf32(c))};
  std::map<std::string, std::any>& known = choices(c);
  if (const auto found = known.find(key); found != known.end())
    return std::any_cast<std::shared_ptr<Cudnn>>(found->second);
  auto made = std::make_shared<Cudnn>(c, pass, window, dtype);
  if (known.size() == kMostChoices) known.clear();
  known[key] = made;
  return made;
}

// The heuristic can suggest an algorithm that then refuses to run.
bool Cudnn::run(const KernelContext& c, void* image, void* filter, void* output, bool adds) {
  cudnnHandle_t handle = dnn_handle(c);
  State& state = *state_;
  for (; !state.left.empty(); state.left.erase(state.left.begin()), state.bytes.reset()) {
    if (!state.prepare(handle, pass_)) continue;
    const cudnnStatus_t status = state.convolve(handle, pass_, {dtype_, adds ? 1.0F : 0.0F},
                                                workspace(c, *state.bytes), image, filter, output);
    if (is_unsupported(status)) continue;
    check_dnn(status, "a cuDNN convolution");
    return true;
  }
  return false;
}

}  // namespace freshet::internal::cuda
