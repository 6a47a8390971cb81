// The plans that a session keeps.
#pragma once

#include <list>
#include <map>

#include "runtime/exec/execution.h"
#include "runtime/session/planner.h"

namespace freshet::internal {

/// Objects that each serve one run at a time, kept between runs.
template <class T>
class Spares {
 public:
  template <class Arg>
  std::unique_ptr<T> take(const Arg& argument) {
    std::unique_lock lock(mutex_);
    if (spares_.empty()) {
      lock.unlock();
      return std::make_unique<T>(argument);
    }
    std::unique_ptr<T> spare = std::move(spares_.back());
    spares_.pop_back();
    return spare;
  }
  void put(std::unique_ptr<T> spare) {
    const std::scoped_lock lock(mutex_);
    spares_.push_back(std::move(spare));
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<T>> spares_;
};

/// A plan for one set of feed shapes.
struct BoundPlan {
  BoundPlan(std::shared_ptr<const CompiledPlan> compiled, const Binding& binding,
            const std::vector<Tensor>& feeds, int threads);
  bool takes(const std::vector<Tensor>& feeds) const;

  std::shared_ptr<const CompiledPlan> compiled;
  std::vector<Shape> feed_shapes;
  BoundKernels kernels;
  Spares<Workspace> workspaces;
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
