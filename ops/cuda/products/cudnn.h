// The one wrapper around cuDNN's convolutions.
#pragma once

#include <freshet/primitive.h>

#include <deque>
#include <memory>

#include "ops/defs/products/window.h"

struct cudnnContext;

namespace freshet::internal::cuda {

/// One pass over NHWC images and an OHWI filter. The window has equal padding on both sides, and
/// every array has 1 to 2^31 - 1 elements.
struct ConvProblem {
  ConvPass pass;
  Window window;
  DType dtype;
  /// Whether the result is added to what is there.
  bool adds;
  bool is_deterministic = false;
  bool allows_tf32 = false;
};

/// The image, the filter and the output. The pass writes one of them.
using ConvArrays = std::array<void*, 3>;

/// One of cuDNN's ways to solve a problem.
struct Engine {
  std::size_t workspace_bytes = 0;
  /// Gives cuDNN's status. It is empty if the engine turned out to be of no use.
  std::function<int(cudnnContext*, void* workspace, const ConvArrays&)> run{};
};
/// Each sets an engine up, which may take long. The best comes first.
using Candidates = std::deque<std::function<Engine()>>;

/// Those of the graph API and of the legacy calls. `refusal` outlives them.
Candidates graph_engines(cudnnContext* handle, const ConvProblem& problem, std::string& refusal);
Candidates legacy_engines(cudnnContext* handle, const ConvProblem& problem, std::string& refusal);
/// Whether a call has succeeded. If it only cannot do what was asked, `refusal` says why; anything
/// else, such as a broken installation, is an error.
bool is_accepted(int status, const char* call, std::string& refusal);

/// A problem, with the engine that it has settled on.
class Cudnn {
 public:
  /// The GPU remembers it, and its choice.
  static std::shared_ptr<Cudnn> find(const KernelContext& c, ConvProblem problem);

  /// False if no engine can.
  bool run(const KernelContext& c, const ConvArrays& arrays);
  const std::string& last_refusal() const { return refusal_; }

 private:
  bool try_next(const KernelContext& c, const ConvArrays& arrays);

  std::deque<std::function<Candidates()>> families_;
  Candidates left_;
  /// Null until one has run.
  std::shared_ptr<const Engine> chosen_;
  std::string refusal_ = "it has no engine that fits the options";
};

}  // namespace freshet::internal::cuda
