// Chooses among cuDNN's engines for a convolution.
#include "ops/cuda/products/cudnn.h"

#include <cudnn.h>

#include <algorithm>

#include "core/device/cuda/current.h"
#include "core/device/cuda/status.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"

namespace freshet::internal::cuda {
namespace {

constexpr std::size_t kMostWorkspace = std::size_t{1} << 30U;
constexpr std::size_t kMostChoices = 4096;
constexpr std::array kBrokenInstallation{CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER,
                                         CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDART,
                                         CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING,
                                         CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE};

Tensor workspace_for(const KernelContext& c, const Engine& engine) {
  return workspace(c, static_cast<std::int64_t>(engine.workspace_bytes));
}

}  // namespace

bool is_accepted(int status, const char* call, std::string& refusal) try {
  check_dnn(status, call);
  return true;
} catch (const Error& error) {
  const int category = CUDNN_STATUS_CATEGORY(status);
  if ((category != CUDNN_STATUS_NOT_SUPPORTED && category != CUDNN_STATUS_BAD_PARAM) ||
      std::ranges::count(kBrokenInstallation, status) > 0)
    throw;
  refusal = error.what();
  return false;
}

std::shared_ptr<Cudnn> Cudnn::find(const KernelContext& c, ConvProblem problem) {
  static_assert(std::has_unique_object_representations_v<Window>);
  problem.is_deterministic = is_deterministic(c);
  problem.allows_tf32 = allows_tf32(c);
  std::string key(reinterpret_cast<const char*>(&problem.window), sizeof(Window));
  key += {static_cast<char>(problem.pass), static_cast<char>(problem.dtype),
          static_cast<char>(problem.adds), static_cast<char>(problem.is_deterministic),
          static_cast<char>(problem.allows_tf32)};
  std::map<std::string, std::any>& known = choices(c);
  if (const auto found = known.find(key); found != known.end())
    return std::any_cast<std::shared_ptr<Cudnn>>(found->second);
  auto made = std::make_shared<Cudnn>();
  const auto add = [&, handle = dnn_handle(c)](auto* family) {
    made->families_.emplace_back(
        [=, &refusal = made->refusal_] { return family(handle, problem, refusal); });
  };
  // The legacy calls have given NaNs in bf16.
  if (problem.dtype == bf16 && !problem.adds && gpu_uses("cudnn_graph")) add(graph_engines);
  add(legacy_engines);
  if (known.size() >= kMostChoices) known.clear();
  known[key] = made;
  return made;
}

// The heuristic can suggest an engine that then refuses to run, so its first run is not held back.
bool Cudnn::try_next(const KernelContext& c, const ConvArrays& arrays) {
  Engine engine = left_.front()();
  if (!engine.run) return false;
  if (engine.workspace_bytes > kMostWorkspace) {
    refusal_ = "it needs too large a workspace; try a smaller batch";
    return false;
  }
  const Tensor workspace = workspace_for(c, engine);
  FRESHET_DNN(cudnnSetStream, dnn_handle(c), static_cast<cudaStream_t>(c.stream()));
  if (!is_accepted(engine.run(dnn_handle(c), raw<void>(workspace), arrays), "a cuDNN convolution",
                   refusal_))
    return false;
  chosen_ = std::make_shared<const Engine>(std::move(engine));
  return true;
}

bool Cudnn::run(const KernelContext& c, const ConvArrays& arrays) {
  if (chosen_ != nullptr) {
    const Tensor workspace = workspace_for(c, *chosen_);
    enqueue(c, [engine = chosen_, handle = dnn_handle(c), scratch = raw<void>(workspace),
                arrays](cudaStream_t stream) {
      FRESHET_DNN(cudnnSetStream, handle, stream);
      check_dnn(engine->run(handle, scratch, arrays), "a cuDNN convolution");
    });
    return true;
  }
  while (!left_.empty() || !families_.empty()) {
    if (left_.empty()) {
      left_ = families_.front()();
      families_.pop_front();
    } else if (try_next(c, arrays)) {
      left_.clear();
      return true;
    } else {
      left_.pop_front();
    }
  }
  return false;
}

}  // namespace freshet::internal::cuda
