// The life of one run: plan, initialize, snapshot, execute, commit.
#include "runtime/session/session_state.h"

#include "core/build/scopes.h"
#include "core/ir/liveness.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"
#include "runtime/plan/place.h"

namespace freshet::internal {
namespace {

/// A spare buffer that no run wants for between one and two such periods is freed.
constexpr std::uint64_t kRunsPerTrim = 64;
const RunOptions kUnlimited;

std::unique_lock<std::timed_mutex> wait_for(std::timed_mutex& mutex, const Limits& limits) {
  if (!limits.any()) return std::unique_lock(mutex);
  while (!mutex.try_lock_until(std::chrono::system_clock::now() + std::chrono::milliseconds(1))) {
    if (const char* reason = limits.exceeded())
      fail("{} while it waited for another run that writes variables", reason);
  }
  return {mutex, std::adopt_lock};
}

}  // namespace

SessionState::SessionState(std::shared_ptr<GraphState> graph, const SessionOptions& options)
    : graph_(std::move(graph)),
      threads_(options.threads == 0 ? hardware_threads() : options.threads),
      seed_(options.seed),
      task_grain_(static_cast<double>(options.task_grain.count())),
      checks_nans_(options.check_nans),
      passes_(options.check_nans ? Passes::none() : options.passes),
      trace_(options.trace),
      replication_(SessionAccess::start_strategy(options)),
      replicas_(replication_ != nullptr ? static_cast<int>(replication_->devices().size()) : 1),
      devices_({is_replicated() ? replication_->devices().front() : options.device, options.tf32,
                options.deterministic}) {
  if (replication_ != nullptr) {
    for (const std::string& device : replication_->devices()) devices_.get(device);
  }
  require(options.threads >= 0 && options.threads <= kMaxThreads,
          "a session cannot have {} threads; give 1 to {}, or 0 for one per core", options.threads,
          kMaxThreads);
}

std::shared_ptr<CachedPlan> SessionState::make_plan(const PlanRequest& request,
                                                    std::vector<Shape> feed_shapes,
                                                    int initialize_from) {
  auto cached = std::make_shared<CachedPlan>();
  cached->feed_shapes = std::move(feed_shapes);
  {
    const std::scoped_lock lock(graph_->mutex);
    require_complete(*graph_, request.roots());
    if (initialize_from < 0) require_frozen_scopes(*graph_);
    GpuConstants used_once;
    GpuConstants* constants = initialize_from < 0 ? &constants_ : &used_once;
    const PlanOptions options{&devices_, constants, threads_, checks_nans_, initialize_from};
    GraphState* graph = graph_.get();
    const PlanRequest* wanted = &request;
    const std::vector<Shape>* shapes = &cached->feed_shapes;
    if (replication_ != nullptr) {
      const Replicated& all = cached->replicated =
          replication_->replicate(*graph, request, *shapes, initialize_from >= 0, devices_);
      std::tie(graph, wanted, shapes) = std::tuple(all.graph.get(), &all.request, &all.feed_shapes);
    }
    if (initialize_from < 0 && (passes_ != Passes::none() || !computed_shapes(*graph).empty())) {
      if (replication_ != nullptr) cached->size = graph->nodes.size();
      const Optimized& fast = cached->optimized =
          optimize(*graph, *wanted, *shapes, {passes_, devices_, threads_, is_replicated()});
      std::tie(graph, wanted) = std::tuple(fast.graph.get(), &fast.request);
    }
    // Passes make constants of their own, which go with their plans.
    std::erase_if(constants_, [](const auto& entry) { return is_unique(entry.second.first); });
    lower(*graph, *wanted, *shapes, options, cached->plan);
    cached->size += graph->nodes.size();
  }
  defer_updates(cached->plan);
  schedule(cached->plan.root, threads_, task_grain_);
  plan_memory(cached->plan.root);
  return cached;
}

std::shared_ptr<CachedPlan> SessionState::plan_for(const PlanRequest& request,
                                                   const std::vector<Tensor>& feeds) {
  const auto make = [&] {
    std::vector<Shape> shapes;
    shapes.reserve(feeds.size());
    for (const Tensor& feed : feeds) shapes.push_back(feed.shape());
    std::shared_ptr<CachedPlan> made = make_plan(request, std::move(shapes), -1);
    ++plans_made_;
    return made;
  };
  return plans_.get(request, feeds, std::cref(make));
}

void SessionState::compute_initial_values(std::span<Node* const> variables, const Limits& limits) {
  PlanRequest request;
  for (Node* variable : variables) {
    request.fetches.push_back({variable});
    request.targets.push_back(variable->get<VariableInfo>().initial.node);
  }
  RandomSteps random(seed_, nullptr);
  const std::vector<Tensor> first =
      execute(*make_plan(request, {}, initialized_), {}, limits, random);
  const std::scoped_lock lock(values_mutex_);
  values_.insert(values_.end(), first.begin(), first.end());
  initialized_ = static_cast<int>(values_.size());
}

// All the new variables are initialized together, so that one that copies another gets that one's
// first value and not whatever it holds when the copy is first used.
void SessionState::initialize(int count, const Limits& limits) {
  if (count <= initialized_) return;
  const auto turn = wait_for(initializing_, limits);
  if (count <= initialized_) return;
  std::unique_lock building(graph_->mutex);
  const std::vector fresh(graph_->variables.begin() + (initialized_ / replicas_),
                          graph_->variables.end());
  building.unlock();
  // If that fails they are tried one by one, to find which are at fault.
  for (std::size_t done = 0, batch = fresh.size(); done < fresh.size();) {
    try {
      compute_initial_values(std::span(fresh).subspan(done, batch), limits);
    } catch (const Error& error) {
      // These may pass, so they are not held against a variable.
      if (limits.exceeded() != nullptr || is_out_of_memory(error)) throw;
      if (std::exchange(batch, 1) > 1) continue;
      const std::scoped_lock lock(values_mutex_);
      values_.reserve(values_.size() + replicas_);
      std::map<int, std::string> reasons;
      for (int replica = 0; replica < replicas_; ++replica) {
        reasons[initialized_ + replica] =
            message("a variable that this needs could not be initialized: {}", error.what());
      }
      failed_.merge(reasons);
      values_.resize(initialized_ += replicas_);
    }
    done += batch;
  }
}

const Tensor& SessionState::value_of(int variable) const {
  if (const auto failure = failed_.find(variable); failure != failed_.end())
    fail("{}", failure->second);
  return values_[variable];
}

std::vector<Tensor> SessionState::run(CachedPlan& cached, std::vector<Tensor> feeds,
                                      const RunOptions& options) {
  // Only a run that has the turn may watch the collectives, since that can abort them.
  const Limits limits(options, cached.communicates() ? replication_.get() : nullptr);
  std::unique_lock<std::timed_mutex> turn;
  try {
    if (const char* reason = limits.exceeded()) fail("{} before it began", reason);
    initialize(cached.plan.variables, Limits(options));
    if (!cached.plan.writes.empty() || (cached.communicates() && replication_->is_ordered()))
      turn = wait_for(writing_, limits);
  } catch (...) {
    note_refusal();
    throw;
  }
  if (++runs_ % kRunsPerTrim == 0) {
    devices_.for_each([](const std::string&, Device& device) { device.trim(); });
  }
  RandomSteps random(seed_, &random_steps_);
  std::optional<Recorder> recorder;
  if (const auto& trace = options.trace ? options.trace : trace_)
    recorder.emplace(*trace, devices_);
  std::vector<Tensor> results;
  try {
    results = execute(cached, std::move(feeds), limits, random, recorder ? &*recorder : nullptr);
  } catch (...) {
    random.undo();
    if (cached.is_joint()) replication_->note_failure();
    throw;
  }
  if (recorder) recorder->finish();
  return results;
}

std::vector<Tensor> SessionState::execute(CachedPlan& cached, std::vector<Tensor> feeds,
                                          const Limits& limits, RandomSteps& random,
                                          Recorder* recorder) {
  const Plan& plan = cached.plan;
  std::unique_ptr<Workspace> workspace = cached.workspaces.take(plan);
  std::unique_ptr<ThreadPool> pool = pools_.take(threads_);
  Activation& root = workspace->acquire(plan.root, nullptr);
  for (const Plan::Binding feed : plan.feeds) root[feed.slot] = std::move(feeds[feed.index]);
  {
    const std::scoped_lock lock(values_mutex_);
    for (const Plan::Binding read : plan.reads) root[read.slot] = value_of(read.index);
  }
  Execution execution(*workspace, *pool, limits, random, recorder);
  run_root(execution, root);
  std::map<std::size_t, Tensor> from_gpus;
  if (!plan.accelerators.empty()) from_gpus = execution.finish(plan, root, devices_.host());
  if (const char* reason = limits.exceeded()) fail("{} before it could commit", reason);
  if (cached.is_joint())
    replication_->agree(mix(mix(refusals_, random_steps_), cached.replicated.traffic.bytes),
                        limits);
  std::vector<Tensor> results = commit(plan, execution, root);
  for (auto& [position, tensor] : from_gpus) results[position] = std::move(tensor);
  for (const int slot : plan.root.left_at_end) TensorAccess::clear(root.slots[slot]);
  try {
    workspace->release(root);
    pools_.put(std::move(pool));
    cached.workspaces.put(std::move(workspace));
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next run makes new ones
  }
  return results;
}

std::vector<Tensor> SessionState::commit(const Plan& plan, Execution& execution, Activation& root) {
  std::vector<Tensor> results;
  results.reserve(plan.fetches.size());
  const std::scoped_lock lock(values_mutex_);
  for (const Instruction& update : plan.commit) {
    // The session and this run hold one reference each. Any other is a snapshot, to be left alone.
    const Tensor& old = root.slots[update.donors.front().slot];
    as_node(*update.node, [&] {
      root.slots[update.output] = TensorAccess::storage(old)->references() == 2
                                      ? old
                                      : update.device->allocate(old.dtype(), old.shape());
    });
  }
  // Nothing below can fail.
  for (const Instruction& update : plan.commit)
    execution.call(update, update.prepared.kernel, root);
  for (const Plan::Binding write : plan.writes) values_[write.index] = root[write.slot];
  for (const Slot fetch : plan.fetches) results.push_back(root[fetch]);
  return results;
}

Tensor SessionState::get(const Node& variable, int replica) {
  require(replica >= 0 && replica < replicas_, "there is no replica {}: this process has {}",
          replica, replicas_);
  const int index = (variable.get<VariableInfo>().index * replicas_) + replica;
  const Limits limits(kUnlimited);
  initialize(index + 1, limits);
  std::unique_lock lock(values_mutex_);
  Tensor value = value_of(index);
  lock.unlock();
  if (memory_of(value) == nullptr) return value;
  value = copy_to(nullptr, value);
  limits.wait_until([&] { return has_arrived(value); });
  return landed(value, devices_.host());
}

std::vector<Tensor> SessionState::snapshot(const std::vector<Node*>& variables) {
  PlanRequest request;
  for (Node* variable : variables) request.fetches.push_back({variable});
  return run(*plan_for(request, {}), {}, kUnlimited);
}

void SessionState::set(const std::vector<std::pair<const Node*, Tensor>>& values,
                       std::optional<RandomState> random) {
  std::vector<std::pair<int, Tensor>> held;
  for (const auto& [variable, value] : values) {
    const int first = variable->get<VariableInfo>().index * replicas_;
    initialize(first + 1, Limits(kUnlimited));
    const std::vector<Tensor> parts =
        is_replicated() ? replication_->share_out(*variable, value) : std::vector{value};
    for (int replica = 0; replica < replicas_; ++replica) {
      Device& device =
          devices_.get(is_replicated() ? replication_->devices()[replica] : *variable->device);
      held.emplace_back(
          first + replica,
          copy_to(memory_of_variable(variable->types.front(), device), parts[replica]));
    }
  }
  const std::scoped_lock turn(writing_);
  const std::scoped_lock lock(values_mutex_);
  for (auto& [index, tensor] : held) {
    values_[index] = std::move(tensor);
    failed_.erase(index);
  }
  if (!random) return;
  seed_ = random->seed;
  random_steps_ = random->steps;
}

}  // namespace freshet::internal
