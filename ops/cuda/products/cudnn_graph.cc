// Convolution in bf16 through cuDNN's graph API.
#include <cudnn.h>

#include <algorithm>

#include "core/device/cuda/status.h"
#include "ops/cuda/products/cudnn.h"

namespace freshet::internal::cuda {
namespace {

using Numbers = std::vector<std::int64_t>;
using Name = cudnnBackendAttributeName_t;

constexpr std::int64_t kAligned = 16;
constexpr std::size_t kMostCandidates = 16;
/// The names of the image, the filter and the output.
constexpr std::array<std::int64_t, 3> kIds{'x', 'w', 'y'};

/// It keeps the descriptors that it is given alive.
class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t made = nullptr;
    FRESHET_DNN(cudnnBackendCreateDescriptor, type, &made);
    own_.reset(made, &cudnnBackendDestroyDescriptor);
  }
  cudnnBackendDescriptor_t get() const { return own_.get(); }

  template <class T>
  Descriptor& set(Name name, cudnnBackendAttributeType_t type, const T& value,
                  std::int64_t count = 1) {
    FRESHET_DNN(cudnnBackendSetAttribute, get(), name, type, count, &value);
    return *this;
  }
  Descriptor& set(Name name, const Numbers& numbers) {
    return set(name, CUDNN_TYPE_INT64, numbers[0], std::ssize(numbers));
  }
  Descriptor& set(Name name, const Descriptor& part) {
    needs(part);
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.get());
  }
  void needs(const Descriptor& part) {
    parts_.insert(parts_.end(), part.parts_.begin(), part.parts_.end());
    parts_.push_back(part.own_);
  }
  Descriptor& finalized() {
    FRESHET_DNN(cudnnBackendFinalize, get());
    return *this;
  }
  bool is_supported(const char* what, std::string& refusal) const {
    return is_accepted(cudnnBackendFinalize(get()), what, refusal);
  }

  /// Gives how many it has filled.
  template <class T>
  std::size_t read(Name name, cudnnBackendAttributeType_t type, T* values,
                   std::int64_t room = 1) const {
    std::int64_t count = 0;
    FRESHET_DNN(cudnnBackendGetAttribute, get(), name, type, room, &count,
                static_cast<void*>(values));
    return std::min(count, room);
  }

 private:
  std::vector<std::shared_ptr<void>> parts_;
  std::shared_ptr<void> own_;
};

/// cuDNN lists the sizes as NCHW, however they are stored.
Descriptor tensor(std::int64_t id, const Shape& nhwc) {
  const auto [n, h, w, c] = std::array{nhwc[0], nhwc[1], nhwc[2], nhwc[3]};
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_BFLOAT16)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, {n, c, h, w})
      .set(CUDNN_ATTR_TENSOR_STRIDES, {h * w * c, 1, w * c, c})
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, Numbers{id})
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Numbers{kAligned})
      .finalized();
}

Descriptor geometry(const Slide& rows, const Slide& columns) {
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Numbers{2})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, {rows.before, columns.before})
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, {rows.after, columns.after})
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, {rows.dilation, columns.dilation})
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, {rows.stride, columns.stride})
      .finalized();
}

struct Operation {
  cudnnBackendDescriptorType_t type;
  Name image, filter, output, geometry, alpha, beta;
};
#define FRESHET_OPERATION(kind, pass, image, filter, output) \
  Operation {                                                \
    CUDNN_BACKEND_OPERATION_CONVOLUTION_##kind##_DESCRIPTOR, \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##image,   \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##filter,  \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##output,  \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_CONV_DESC, \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_ALPHA,     \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_BETA       \
  }
/// By pass.
constexpr std::array kOperations{FRESHET_OPERATION(FORWARD, FORWARD, X, W, Y),
                                 FRESHET_OPERATION(BACKWARD_DATA, BWD_DATA, DX, W, DY),
                                 FRESHET_OPERATION(BACKWARD_FILTER, BWD_FILTER, X, DW, DY)};

/// The groups follow from the filter's channels.
Descriptor operation(const ConvProblem& problem) {
  const Window& w = problem.window;
  const Operation& names = kOperations.at(static_cast<std::size_t>(problem.pass));
  return Descriptor(names.type)
      .set(names.image, tensor(kIds[0], w.image()))
      .set(names.filter, tensor(kIds[1], {w.output_channels, w.rows.window, w.columns.window,
                                          w.input_channels / w.groups}))
      .set(names.output, tensor(kIds[2], w.output()))
      .set(names.geometry, geometry(w.rows, w.columns))
      .set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F)
      .set(names.beta, CUDNN_TYPE_FLOAT, 0.0F);
}

bool is_allowed(const Descriptor& choice, const ConvProblem& problem) {
  const Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  cudnnBackendDescriptor_t filled = engine.get();
  choice.read(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, &filled);
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(engine.read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                           notes.data(), std::ssize(notes)));
  return std::ranges::none_of(notes, [&](cudnnBackendNumericalNote_t note) {
    return note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
           (note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC && problem.is_deterministic);
  });
}

Engine plan_for(cudnnHandle_t handle, const Descriptor& choice, std::string& refusal) {
  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, choice);
  // An engine that is compiled now may fail in any way, and others follow.
  if (cudnnBackendFinalize(plan.get()) != CUDNN_STATUS_SUCCESS) {
    refusal = "none of its plans could be built";
    return {};
  }
  std::int64_t bytes = 0;
  plan.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &bytes);
  return {static_cast<std::size_t>(bytes),
          [plan](cudnnHandle_t on, void* workspace, const ConvArrays& arrays) {
            Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
            pack.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, arrays[0], 3)
                .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, kIds[0], 3)
                .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
                .finalized();
            return cudnnBackendExecute(on, plan.get(), pack.get());
          }};
}

}  // namespace

Candidates graph_engines(cudnnHandle_t handle, const ConvProblem& problem, std::string& refusal) {
  const Descriptor convolution = operation(problem);
  if (!convolution.is_supported("describing a convolution to cuDNN", refusal)) return {};
  Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, convolution)
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle);
  if (!graph.is_supported("building a cuDNN graph", refusal)) return {};
  Candidates candidates;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristic.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
    if (!heuristic.is_supported("choosing a cuDNN engine", refusal)) continue;
    std::vector<Descriptor> choices;
    std::array<cudnnBackendDescriptor_t, kMostCandidates> results{};
    for (cudnnBackendDescriptor_t& result : results) {
      choices.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).needs(heuristic);
      result = choices.back().get();
    }
    const std::size_t count =
        heuristic.read(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, results.data(),
                       kMostCandidates);
    for (const Descriptor& choice : std::span(choices).first(count)) {
      if (is_allowed(choice, problem))
        candidates.emplace_back([=, &refusal] { return plan_for(handle, choice, refusal); });
    }
  }
  return candidates;
}

}  // namespace freshet::internal::cuda
