// The emulated graph API of cuDNN, for one convolution. The real library checks every descriptor
// that needs no GPU, and engines are the legacy algorithms of the same numbers.
#include <cudnn.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "tests/cuda/emulator/machine.h"

using namespace emulator;

namespace {

using Name = cudnnBackendAttributeName_t;

#define REAL(function) reinterpret_cast<decltype(&(function))>(dlsym(RTLD_NEXT, #function))

std::set<const void*>& alive = *new std::set<const void*>;

struct Descriptor {
  static Descriptor& at(const void* address) {
    demand(alive.contains(address), "a descriptor has been destroyed");
    return *static_cast<Descriptor*>(const_cast<void*>(address));
  }
  const std::vector<std::int64_t>& all(Name name) const {
    demand(values.contains(name), "an attribute has not been set");
    return values.at(name);
  }
  int number(Name name, std::size_t i = 0) const { return static_cast<int>(all(name).at(i)); }
  void* pointer(Name name, std::size_t i = 0) const {
    return reinterpret_cast<void*>(all(name).at(i));
  }
  const Descriptor& part(Name name) const {
    demand(at(pointer(name)).is_final, "a descriptor has not been finalized");
    return at(pointer(name));
  }

  cudnnBackendDescriptorType_t type;
  void* real = nullptr;
  bool is_final = false;
  std::map<Name, std::vector<std::int64_t>> values{};
  /// For an engine or its configuration.
  int engine = 0;
  const Descriptor* graph = nullptr;
};

template <class Body>
cudnnStatus_t backend_call(const char* name, const Body& body) {
  return call(name, CUDNN_STATUS_EXECUTION_FAILED, CUDNN_STATUS_BAD_PARAM, body);
}

void demand_success(cudnnStatus_t status) {
  std::array<char, 512> why{};
  if (status != CUDNN_STATUS_SUCCESS) cudnnGetLastErrorString(why.data(), why.size());
  demand(status == CUDNN_STATUS_SUCCESS,
         (std::string("the real cuDNN refuses that: ") + why.data()).c_str());
}

/// An operation's image, filter, output and geometry.
std::array<const Descriptor*, 4> parts_of(const Descriptor& op) {
#define PARTS(pass, x, w, y)                                \
  {&op.part(CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##x), \
   &op.part(CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##w), \
   &op.part(CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##y), \
   &op.part(CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_CONV_DESC)}
  if (op.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
    return PARTS(FORWARD, X, W, Y);
  if (op.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR)
    return PARTS(BWD_DATA, DX, W, DY);
  return PARTS(BWD_FILTER, X, DW, DY);
}

std::array<int, 4> sizes_of(const Descriptor& tensor) {
  const auto size = [&](std::size_t axis) {
    return tensor.number(CUDNN_ATTR_TENSOR_DIMENSIONS, axis);
  };
  const std::int64_t row = std::int64_t{size(3)} * size(1);
  demand(tensor.all(CUDNN_ATTR_TENSOR_STRIDES) ==
             std::vector<std::int64_t>{size(2) * row, 1, row, size(1)},
         "only packed NHWC is emulated");
  return {size(0), size(1), size(2), size(3)};
}

/// The same operation, as the legacy calls take it.
class Legacy {
 public:
  explicit Legacy(const Descriptor& op) : op_(op), parts_(parts_of(op)) {
    const auto type = static_cast<cudnnDataType_t>(parts_[0]->number(CUDNN_ATTR_TENSOR_DATA_TYPE));
    for (const int k : {0, 2}) {
      const auto [n, c, h, w] = sizes_of(*parts_.at(k));
      cudnnCreateTensorDescriptor(k == 0 ? &x_ : &y_);
      cudnnSetTensor4dDescriptor(k == 0 ? x_ : y_, CUDNN_TENSOR_NHWC, type, n, c, h, w);
    }
    const auto [outputs, inputs, h, w] = sizes_of(*parts_[1]);
    cudnnCreateFilterDescriptor(&w_);
    cudnnSetFilter4dDescriptor(w_, type, CUDNN_TENSOR_NHWC, outputs, inputs, h, w);
    const Descriptor& how = *parts_[3];
    cudnnCreateConvolutionDescriptor(&how_);
    cudnnSetConvolution2dDescriptor(
        how_, how.number(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS),
        how.number(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, 1),
        how.number(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES),
        how.number(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, 1),
        how.number(CUDNN_ATTR_CONVOLUTION_DILATIONS),
        how.number(CUDNN_ATTR_CONVOLUTION_DILATIONS, 1),
        static_cast<cudnnConvolutionMode_t>(how.number(CUDNN_ATTR_CONVOLUTION_CONV_MODE)),
        static_cast<cudnnDataType_t>(how.number(CUDNN_ATTR_CONVOLUTION_COMP_TYPE)));
    cudnnSetConvolutionGroupCount(how_, sizes_of(*parts_[0])[1] / inputs);
  }
  Legacy(const Legacy&) = delete;
  Legacy& operator=(const Legacy&) = delete;
  Legacy(Legacy&&) = delete;
  Legacy& operator=(Legacy&&) = delete;
  ~Legacy() {
    for (cudnnTensorDescriptor_t tensor : {x_, y_}) cudnnDestroyTensorDescriptor(tensor);
    cudnnDestroyFilterDescriptor(w_);
    cudnnDestroyConvolutionDescriptor(how_);
  }

  std::int64_t workspace(int engine) const {
    const auto [n, c, h, w] = sizes_of(*parts_[1]);
    return engine == 1 ? std::int64_t{4} * n * c * h * w : 0;
  }

  cudnnStatus_t run(cudnnHandle_t handle, int engine, const Descriptor& pack) const {
    const auto array = [&](int k) {
      const std::vector<std::int64_t>& ids = pack.all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
      return pack.pointer(
          CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
          std::ranges::find(ids, parts_.at(k)->number(CUDNN_ATTR_TENSOR_UNIQUE_ID)) - ids.begin());
    };
    void* scratch = pack.pointer(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
    const float one = 1;
    const float zero = 0;
    if (op_.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR) {
      return cudnnConvolutionForward(handle, &one, x_, array(0), w_, array(1), how_,
                                     static_cast<cudnnConvolutionFwdAlgo_t>(engine), scratch,
                                     workspace(engine), &zero, y_, array(2));
    }
    if (op_.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR) {
      return cudnnConvolutionBackwardData(handle, &one, w_, array(1), y_, array(2), how_,
                                          static_cast<cudnnConvolutionBwdDataAlgo_t>(engine),
                                          scratch, workspace(engine), &zero, x_, array(0));
    }
    return cudnnConvolutionBackwardFilter(handle, &one, x_, array(0), y_, array(2), how_,
                                          static_cast<cudnnConvolutionBwdFilterAlgo_t>(engine),
                                          scratch, workspace(engine), &zero, w_, array(1));
  }

 private:
  const Descriptor& op_;
  std::array<const Descriptor*, 4> parts_;
  cudnnTensorDescriptor_t x_ = nullptr;
  cudnnTensorDescriptor_t y_ = nullptr;
  cudnnFilterDescriptor_t w_ = nullptr;
  cudnnConvolutionDescriptor_t how_ = nullptr;
};

const Descriptor& operation_of(const Descriptor& configuration) {
  return Descriptor::at(configuration.graph).part(CUDNN_ATTR_OPERATIONGRAPH_OPS);
}

/// Fills the descriptors that the caller has made.
std::int64_t fill(const Descriptor& from, std::int64_t room, void* const* descriptors) {
  const bool lists = from.type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR;
  const std::vector engines = lists ? std::vector{2, 3, 0, 1} : std::vector{from.engine};
  for (std::int64_t i = 0; i < std::min(room, std::ssize(engines)); ++i) {
    Descriptor& each = Descriptor::at(descriptors[i]);
    demand(
        each.type == (lists ? CUDNN_BACKEND_ENGINECFG_DESCRIPTOR : CUDNN_BACKEND_ENGINE_DESCRIPTOR),
        "that is the wrong kind of descriptor");
    each.engine = engines[i];
    each.graph = lists ? &from.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH) : from.graph;
    each.is_final = true;
  }
  return std::ssize(engines);
}

}  // namespace

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t descriptorType,
                                           cudnnBackendDescriptor_t* descriptor) {
  return backend_call(__func__, [&](Machine&) {
    auto* made = new Descriptor{descriptorType};
    alive.insert(*descriptor = made);
    if (descriptorType < CUDNN_BACKEND_ENGINE_DESCRIPTOR ||
        descriptorType > CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
      if (descriptorType != CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
        demand_success(REAL(cudnnBackendCreateDescriptor)(descriptorType, &made->real));
    }
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  return backend_call(__func__, [&](Machine&) {
    const std::unique_ptr<Descriptor> own(&Descriptor::at(descriptor));
    alive.erase(descriptor);
    return own->real != nullptr ? REAL(cudnnBackendDestroyDescriptor)(own->real)
                                : CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, Name attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       std::int64_t elementCount, const void* arrayOfElements) {
  return backend_call(__func__, [&](Machine&) {
    Descriptor& own = Descriptor::at(descriptor);
    demand(!own.is_final, "it has been finalized");
    const bool is_part = attributeType == CUDNN_TYPE_BACKEND_DESCRIPTOR;
    const std::size_t item = is_part || attributeType == CUDNN_TYPE_INT64 ||
                                     attributeType == CUDNN_TYPE_VOID_PTR ||
                                     attributeType == CUDNN_TYPE_HANDLE
                                 ? 8
                                 : 4;
    std::vector<std::int64_t>& values = own.values[attributeName] =
        std::vector<std::int64_t>(elementCount);
    for (std::size_t i = 0; i < values.size(); ++i)
      std::memcpy(&values[i], static_cast<const char*>(arrayOfElements) + (i * item), item);
    const void* given =
        is_part ? static_cast<const void*>(&own.part(attributeName).real) : arrayOfElements;
    if (own.real != nullptr)
      demand_success(REAL(cudnnBackendSetAttribute)(own.real, attributeName, attributeType,
                                                    elementCount, given));
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  return backend_call(__func__, [&](Machine& machine) {
    Descriptor& own = Descriptor::at(descriptor);
    if (own.real != nullptr) demand_success(REAL(cudnnBackendFinalize)(own.real));
    if (own.type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) {
      own.all(CUDNN_ATTR_OPERATIONGRAPH_HANDLE);
      if (!machine.settings.has_engines || !machine.settings.has_convolutions)
        return CUDNN_STATUS_NOT_SUPPORTED;
    }
    if (own.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR &&
        own.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).engine == 2)
      return CUDNN_STATUS_NOT_SUPPORTED;
    own.is_final = true;
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor,
                                       Name attributeName,
                                       cudnnBackendAttributeType_t /*attributeType*/,
                                       std::int64_t requestedElementCount,
                                       std::int64_t* elementCount, void* arrayOfElements) {
  return backend_call(__func__, [&](Machine&) {
    const Descriptor& own = Descriptor::at(descriptor);
    demand(own.is_final, "it has not been finalized");
    if (attributeName == CUDNN_ATTR_ENGINEHEUR_RESULTS ||
        attributeName == CUDNN_ATTR_ENGINECFG_ENGINE) {
      *elementCount = fill(own, requestedElementCount, static_cast<void* const*>(arrayOfElements));
    } else if (attributeName == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
      *static_cast<cudnnBackendNumericalNote_t*>(arrayOfElements) =
          CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
      *elementCount = own.engine == 0 ? 1 : 0;
    } else {
      demand(attributeName == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
             "that attribute is not emulated");
      const Descriptor& choice = own.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
      *static_cast<std::int64_t*>(arrayOfElements) =
          Legacy(operation_of(choice)).workspace(choice.engine);
      *elementCount = 1;
    }
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack) {
  return backend_call(__func__, [&](Machine&) {
    const Descriptor& plan = Descriptor::at(executionPlan);
    const Descriptor& pack = Descriptor::at(variantPack);
    demand(plan.is_final && pack.is_final, "a descriptor has not been finalized");
    const Descriptor& choice = plan.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    return Legacy(operation_of(choice)).run(handle, choice.engine, pack);
  });
}
