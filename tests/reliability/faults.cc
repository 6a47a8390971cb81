// Makes each node of a training step fail in turn.
#include "tests/reliability/faults.h"

#include "core/build/builder.h"
#include "runtime/session/session_state.h"
#include "tests/reliability/model.h"

namespace {

using namespace freshet::internal;

/// A CPU device that calls `before` as it allocates.
class Tripwire final : public Device {
 public:
  Tripwire(Device& real, std::function<void()> before) : real_(real), before_(std::move(before)) {}

  fr::Tensor allocate(fr::DType dtype, const fr::Shape& shape) override {
    before_();
    return real_.allocate(dtype, shape);
  }
  void trim() override { real_.trim(); }
  fr::MemoryStats memory() const override { return real_.memory(); }
  void reset_peak_memory() override { real_.reset_peak_memory(); }

 private:
  Device& real_;
  std::function<void()> before_;
};

class Saboteur {
 public:
  Saboteur(const Mishap& fault, const fr::SessionOptions& options)
      : fault_(fault), session_(model_.g, options), twin_(model_.g, options) {
    const GraphState& graph = graph_of(model_.g);
    PlanRequest request{{port_of(model_.loss)}, nodes_in(graph, {model_.train}), {}};
    for (const Port input : ports_in(graph, model_.inputs)) request.inputs.push_back(input.node);
    cached_ = SessionAccess::state(session_).plan_for(request, LoopyModel::batch(0),
                                                      Limits(fr::RunOptions()));
    auto& plan = const_cast<Plan&>(cached_->compiled->plan);
    wire(plan.root.instructions);
    // A kernel that updates a variable as the run commits promises not to throw.
    if (fault.at_allocations || !fault.is_immediate) wire(plan.commit);
  }

  Tally run(bool every_iteration) {
    for (const Instruction* site : sites_) {
      int turn = 1;
      while (!testing::Test::HasFailure() && strike(*site, turn) && every_iteration) ++turn;
    }
    EXPECT_EQ(session_.plans_made(), 1);
    return tally_;
  }

 private:
  void wire(std::vector<Instruction>& instructions) {
    for (Instruction& instruction : instructions) {
      for (Block& block : instruction.blocks) wire(block.instructions);
      EXPECT_EQ(instruction.prepared.cache, nullptr) << "this kernel is not prepared yet";
      const auto trip = [this, site = &instruction] {
        if (site == target_ && --turns_left_ == 0) fault_.strike(cancellation_);
      };
      // A GPU does not call the kernels that it has put off, but joins them.
      if (!fault_.at_allocations && instruction.prepared.kernel && instruction.writes.empty()) {
        instruction.prepared.kernel = [trip, real = instruction.prepared.kernel](const auto& c) {
          trip();
          real(c);
        };
        sites_.push_back(&instruction);
      } else if (fault_.at_allocations && instruction.device != nullptr &&
                 instruction.accelerator == nullptr) {
        instruction.device = &tripwires_.emplace_back(*instruction.device, trip);
        sites_.push_back(&instruction);
      }
    }
  }

  /// Gives whether the node had that many turns.
  bool strike(const Instruction& site, int turn) {
    SCOPED_TRACE(describe(*site.node) + ", turn " + std::to_string(turn));
    const std::vector<fr::Tensor> batch = LoopyModel::batch(++steps_);
    // Small results have buffers from the last run, and updates none, unless these are held.
    cached_->compiled->workspaces.take(cached_->compiled->plan);
    std::vector<fr::Tensor> held;
    for (const fr::Variable& variable :
         steps_ % 2 == 0 || fault_.at_allocations ? model_.g.variables() : fr::Variables()) {
      for (int replica = 0; replica < session_.replicas(); ++replica)
        held.push_back(session_.get(variable, replica));
    }
    cancellation_ = {};
    turns_left_ = turn;
    target_ = &site;
    fr::Tensor loss;
    std::string error;
    try {
      loss = step_(batch, {.timeout = std::chrono::minutes(1), .cancellation = cancellation_})[0];
    } catch (const fr::Error& thrown) {
      error = thrown.what();
    }
    target_ = nullptr;
    fault_.mend();
    const bool struck = turns_left_ <= 0;
    tally_.strikes += struck ? 1 : 0;
    if (!error.empty() || (struck && fault_.is_immediate)) {
      ++tally_.errors;
      const std::string name = fault_.is_immediate ? describe(*site.node) : "";
      EXPECT_TRUE(fails_with([&] { throw fr::Error(error); }, {fault_.text, name}));
      EXPECT_TRUE(model_.state(session_) == expected_) << "a variable changed: " << error;
      loss = step_(batch)[0];
    }
    EXPECT_EQ(loss.item<float>(), twin_step_(batch)[0].item<float>());
    expected_ = model_.state(twin_);
    EXPECT_TRUE(model_.state(session_) == expected_) << "the next step went wrong: " << error;
    return struck;
  }

  const Mishap& fault_;
  const LoopyModel model_;
  std::deque<Tripwire> tripwires_;
  fr::Session session_;
  fr::Session twin_;
  fr::Step step_ = model_.prepare(session_);
  fr::Step twin_step_ = model_.prepare(twin_);
  std::string expected_ = model_.state(twin_);
  std::shared_ptr<BoundPlan> cached_;
  std::vector<const Instruction*> sites_;
  const Instruction* target_ = nullptr;
  std::atomic<int> turns_left_ = 0;
  fr::Cancellation cancellation_;
  unsigned steps_ = 0;
  Tally tally_;
};

}  // namespace

Tally strike_everywhere(const Mishap& fault, fr::SessionOptions options, bool every_iteration,
                        int devices) {
  if (devices > 1) options.strategy = replicas(devices);
  options.deterministic = true;
  const Tally tally = Saboteur(fault, options).run(every_iteration);
  std::printf("%d faults, %d errors\n", tally.strikes, tally.errors);
  return tally;
}
