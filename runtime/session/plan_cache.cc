// The plans that a session keeps.
#include "runtime/session/plan_cache.h"

#include <algorithm>

#include "core/tensor/storage.h"

namespace freshet::internal {
namespace {

/// The oldest are dropped while there are more than `count`, and their sizes add up to more than
/// `size`. So a small model keeps a binding for each of hundreds of shapes.
struct Room {
  std::size_t count;
  std::size_t size;
};
constexpr Room kPlans{64, 100'000};   // in nodes
constexpr Room kBindings{8, 20'000};  // in kernels of their own
/// What any entry costs.
constexpr std::size_t kLeastSize = 50;

template <class List, class SizeOf>
void make_room(List& recent, Room room, const SizeOf& size_of_entry) {
  std::size_t count = 0;
  std::size_t size = 0;
  recent.remove_if([&](const auto& entry) {
    size += kLeastSize + size_of_entry(*entry.second);
    return ++count > room.count && size > room.size;
  });
}

template <class List, class Test>
bool move_to_front(List& recent, const Test& test) {
  const auto found = std::ranges::find_if(recent, test);
  if (found != recent.end()) recent.splice(recent.begin(), recent, found);
  return found != recent.end();
}

}  // namespace

BoundPlan::BoundPlan(std::shared_ptr<const CompiledPlan> compiled, const Binding& binding,
                     const std::vector<Tensor>& feeds, int threads)
    : compiled(std::move(compiled)), kernels(this->compiled->plan, binding, threads) {
  for (const Tensor& feed : feeds) feed_shapes.push_back(feed.shape());
  if (const std::optional<Replicated>& replicated = this->compiled->replicated) {
    traffic = replicated->traffic;
    for (const Type& type : binding(replicated->sent))
      traffic.bytes += byte_size(type.dtype, type.shape);
  }
}

bool BoundPlan::takes(const std::vector<Tensor>& feeds) const {
  return std::ranges::equal(feed_shapes, feeds, {}, {}, &Tensor::shape) &&
         compiled->takes_flags(feeds);
}

std::shared_ptr<BoundPlan> PlanCache::get(
    const PlanRequest& request, const std::vector<Tensor>& feeds, int threads,
    const std::function<std::shared_ptr<const CompiledPlan>()>& make) {
  Key key{std::ssize(request.fetches), std::ssize(request.targets)};
  for (const Port fetch : request.fetches) key.insert(key.end(), {fetch.node->id, fetch.index});
  for (const Node* target : request.targets) key.push_back(target->id);
  for (const Node* input : request.inputs) key.push_back(input->id);

  std::unique_lock lock(mutex_);
  if (move_to_front(bound_, [&](const auto& entry) {
        return entry.first == key && entry.second->takes(feeds);
      })) {
    move_to_front(compiled_, [&](const auto& entry) {
      return entry.second == bound_.front().second->compiled;
    });
    return bound_.front().second;
  }
  std::vector<std::shared_ptr<const CompiledPlan>> candidates;
  for (const auto& [other, compiled] : compiled_) {
    if (other == key && compiled->takes_flags(feeds)) candidates.push_back(compiled);
  }
  lock.unlock();

  std::optional<Binding> binding;
  auto chosen = std::ranges::find_if(candidates, [&](const auto& each) {
    return (binding = each->symbols.bind(feeds)).has_value();
  });
  const std::shared_ptr<const CompiledPlan> compiled = binding ? *chosen : make();
  auto bound = std::make_shared<BoundPlan>(
      compiled, binding ? *binding : compiled->symbols.bind(feeds).value(), feeds, threads);
  keep(key, bound);
  return bound;
}

void PlanCache::keep(const Key& key, const std::shared_ptr<BoundPlan>& bound) {
  const std::scoped_lock lock(mutex_);
  if (!move_to_front(compiled_,
                     [&](const auto& entry) { return entry.second == bound->compiled; })) {
    compiled_.emplace_front(key, bound->compiled);
    make_room(compiled_, kPlans,
              [](const CompiledPlan& each) { return each.optimized.graph->nodes.size(); });
    std::set<const CompiledPlan*> kept;
    for (const auto& entry : compiled_) kept.insert(entry.second.get());
    bound_.remove_if(
        [&](const auto& entry) { return !kept.contains(entry.second->compiled.get()); });
  }
  bound_.emplace_front(key, bound);
  make_room(bound_, kBindings, [](const BoundPlan& each) {
    return each.kernels.own.size() + (each.kernels.prepared.size() / 16);
  });
}

}  // namespace freshet::internal
