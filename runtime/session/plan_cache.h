// The plans that a session keeps.
#pragma once

#include <list>
#include <map>

#include "runtime/session/planner.h"

namespace freshet::internal {

/// A plan for one set of feed shapes.
struct BoundPlan {
  BoundPlan(std::shared_ptr<const CompiledPlan> compiled, const Binding& binding,
            const std::vector<Tensor>& feeds, int threads);
  bool takes(const std::vector<Tensor>& feeds) const;

  std::shared_ptr<const CompiledPlan> compiled;
  std::vector<Shape> feed_shapes;
  BoundKernels kernels;
  Traffic traffic;
};

/// It keeps the most recently used plans, and of their bindings. It is thread-safe.
class PlanCache {
 public:
  /// `make` is called, unlocked, if no plan for that request holds for the feeds.
  std::shared_ptr<BoundPlan> get(const PlanRequest& request, const std::vector<Tensor>& feeds,
                                 int threads,
                                 const std::function<std::shared_ptr<const CompiledPlan>()>& make);

 private:
  using Key = std::vector<std::int64_t>;
  /// Most recently used first.
  template <class T>
  using Recent = std::list<std::pair<Key, std::shared_ptr<T>>>;

  void keep(const Key& key, const std::shared_ptr<BoundPlan>& bound);

  std::mutex mutex_;
  Recent<const CompiledPlan> compiled_;
  Recent<BoundPlan> bound_;
};

}  // namespace freshet::internal
