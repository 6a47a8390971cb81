// The usual loops around a model's steps.
#include <freshet/trainer.h>

#include <algorithm>
#include <cmath>

#include "autodiff/loss_scale.h"
#include "core/builder.h"
#include "core/storage.h"
#include "distribute/resuming.h"
#include "runtime/session_state.h"

namespace freshet {

using namespace internal;

namespace {

Tensor joined(const std::vector<Tensor>& parts) {
  std::int64_t rows = 0;
  for (const Tensor& part : parts) {
    require(part.shape().rank() > 0 && part.shape().with(0, 0) == parts[0].shape().with(0, 0),
            "predict: cannot join outputs of {} and {} along a first axis", parts[0].shape(),
            part.shape());
    rows += part.shape()[0];
  }
  Tensor all = uninitialized(parts[0].dtype(), parts[0].shape().with(0, rows));
  auto* next = raw<std::byte>(all);
  for (const Tensor& part : parts) next = std::ranges::copy(part.bytes(), next).out;
  return all;
}

/// It is part of the step, so that the variables stay as they were before the bad batch.
const Primitive& loss_check_record() {
  static const Primitive record{
      .name = "the Trainer's check",
      .infer = [](const Signature&) { return Types{{boolean, {0}}}; },
      .cpu = [](const Signature&) -> Kernel {
        return [](const KernelContext& c) {
          const auto loss = c.input_tensor(0).item<double>();
          require(std::isfinite(loss),
                  "the loss is {}, which is not finite; try a lower learning rate, or find the "
                  "cause with the session's option check_nans",
                  loss);
        };
      },
      .traits = {.no_gradient = true, .stateful = true}};
  return record;
}

Ops each_of(const Metrics& metrics, Op Metric::* part) {
  Ops ops;
  for (const Metric& metric : metrics) ops.push_back(metric.*part);
  return ops;
}

std::optional<std::int64_t> total_steps(const data::Dataset& batches,
                                        std::optional<std::int64_t> epochs,
                                        std::optional<std::int64_t> steps) {
  std::int64_t total = 0;
  if (!epochs || !batches.size() || __builtin_mul_overflow(*epochs, *batches.size(), &total))
    return steps;
  return std::min(total, steps.value_or(total));
}

}  // namespace

/// Runs a step on each batch of one pass, with the next batch staged meanwhile.
class Trainer::Feeder {
 public:
  Feeder(const Trainer& trainer, data::Iterator batches, Values fetches, Ops targets, bool training,
         std::int64_t steps_before = 0)
      : session_(*trainer.session_),
        model_(trainer.model_),
        batches_(std::move(batches)),
        fetches_(std::move(fetches)),
        targets_(std::move(targets)),
        training_(training),
        steps_(steps_before) {
    stage();
  }

  bool has_more() const { return staged_.has_value(); }

  /// The fetches, and the number of examples.
  std::pair<std::vector<Tensor>, std::int64_t> run() {
    const auto [step, examples] = *std::exchange(staged_, std::nullopt);
    stage();
    ++steps_;
    try {
      return {step(), examples};
    } catch (const Error& error) {
      fail("{} {} failed, and changed nothing: {}", training_ ? "step" : "batch", steps_,
           error.what());
    }
  }

 private:
  void stage() {
    std::optional<data::Element> batch = batches_();
    if (!batch) return;
    require(!batch->empty() && batch->size() <= model_.inputs.size(),
            "a batch has {} columns, but the model has {} inputs", batch->size(),
            model_.inputs.size());
    if (std::exchange(columns_, batch->size()) != batch->size()) {
      Values inputs(model_.inputs.begin(), model_.inputs.begin() + std::ssize(*batch));
      if (model_.training.defined()) inputs.push_back(model_.training);
      step_ = session_.prepare(fetches_, inputs, targets_);
    }
    const Shape shape = batch->front().shape();
    if (model_.training.defined()) batch->emplace_back(training_);
    const StagedStep staged = step_.stage(std::move(*batch));
    const int axis = std::max(port_of(model_.inputs[0]).node->get<InputInfo>().split_axis, 0);
    staged_.emplace(staged, shape.rank() > 0 ? shape[axis] : 1);
  }

  Session& session_;
  const Model& model_;
  data::Iterator batches_;
  Values fetches_;
  Ops targets_;
  bool training_;
  std::int64_t steps_;
  std::size_t columns_ = 0;
  Step step_;
  std::optional<std::pair<StagedStep, std::int64_t>> staged_;
};

Trainer::Trainer(Session& session, Model model)
    : session_(std::make_shared<Session>(SessionAccess::share(session))), model_(std::move(model)) {
  require(!model_.inputs.empty(), "a Trainer's model needs at least one input");
  const GraphState& graph = SessionAccess::state(session).graph();
  for (const Port input : ports_in(graph, model_.inputs)) {
    require(input.node->role == Role::input, "{}: a Trainer's inputs must be made by Graph::input",
            describe(*input.node));
  }
  require(!model_.loss.defined() || model_.loss.shape().elements() == 1,
          "a Trainer's loss must be a scalar; take its mean");
  std::set<std::string> names{"loss"};
  for (const Metric& metric : model_.metrics)
    require(names.insert(metric.name).second, "the name \"{}\" is taken; give the metric another",
            metric.name);
}

Logs Trainer::run_pass(Feeder& feeder, Pass& pass,
                       const std::function<bool(double, std::int64_t)>& goes_on) {
  require(feeder.has_more() || pass.batches > 0, "the dataset has no batches");
  if (pass.batches == 0) session_->run({}, {}, each_of(model_.metrics, &Metric::reset));
  for (bool more = true; more && feeder.has_more();) {
    const auto [fetched, examples] = feeder.run();
    const double loss = fetched.empty() ? 0 : fetched[0].item<double>();
    ++pass.batches;
    if (examples > 0 && (!goes_on || std::isfinite(loss))) {  // not a skipped step
      pass.total += loss * static_cast<double>(examples);
      pass.examples += static_cast<double>(examples);
    }
    more = !goes_on || goes_on(loss, examples);
  }
  Logs logs;
  if (model_.loss.defined()) logs["loss"] = pass.total / pass.examples;
  Values results;
  for (const Metric& metric : model_.metrics) results.push_back(metric.result);
  const std::vector<Tensor> figures = session_->run(results);
  for (std::size_t i = 0; i < figures.size(); ++i) {
    const std::string& name = model_.metrics[i].name;
    std::size_t element = 0;
    for (const double figure : figures[i].to_vector<double>())
      logs[figures[i].shape().rank() == 0 ? name : message("{}/{}", name, element++)] = figure;
  }
  return logs;
}

class Trainer::Fit {
 public:
  Fit(Trainer& trainer, const data::Dataset& batches, const FitOptions& options)
      : trainer_(trainer),
        model_(trainer.model_),
        batches_(batches),
        options_(options),
        epochs_(options.steps ? options.epochs : options.epochs.value_or(1)),
        progress_{.session = *trainer.session_,
                  .model = model_,
                  .total_steps = total_steps(batches, epochs_, options.steps)},
        pass_{.number = trainer.passes_} {
    if (options.checkpoints) resumer_.emplace(*options.checkpoints, progress_, pass_);
  }

  std::vector<Logs> run() {
    std::vector<Logs> history;
    notify(&Callback::on_begin);
    while (goes_on() && !(epochs_ && progress_.epoch >= *epochs_)) history.push_back(run_epoch());
    notify(&Callback::on_end);
    // A checkpoint counts only whole epochs, and its pass says how far the next has come.
    if (!history.empty() && pass_.batches > 0) --progress_.epoch;
    if (resumer_ && !history.empty()) resumer_->save_if_due(true);
    return history;
  }

 private:
  bool goes_on() const {
    return !progress_.stop && !(options_.steps && progress_.step >= *options_.steps);
  }

  void notify(std::function<void(Progress&)> Callback::* event) {
    for (const Callback& callback : options_.callbacks) {
      if (callback.*event) (callback.*event)(progress_);
    }
  }

  double skipped_steps() const {
    const Variables skips = model_.loss.graph().variables(kSkippedSteps);
    return skips.empty() ? 0 : progress_.session.get(skips[0]).item<double>();
  }

  bool after_step(double loss, std::int64_t examples) {
    ++progress_.step;
    progress_.loss = loss;
    progress_.examples = examples;
    notify(&Callback::on_step);
    if (resumer_ && goes_on()) resumer_->save_if_due();
    return goes_on();
  }

  Logs run_epoch() {
    Ops targets = each_of(model_.metrics, &Metric::update);
    targets.push_back(model_.train);
    if (trainer_.loss_check_.defined()) targets.emplace_back(trainer_.loss_check_);
    trainer_.passes_ = pass_.number + 1;
    Feeder feeder(trainer_, batches_.iterate(pass_.number, pass_.batches), {model_.loss}, targets,
                  true, progress_.step);
    if (pass_.batches == 0) pass_.skipped = skipped_steps();
    trainer_.in_epoch_ = true;
    const ScopeGuard leave([this] { trainer_.in_epoch_ = false; });
    Logs& logs = progress_.logs = trainer_.run_pass(
        feeder, pass_,
        [this](double loss, std::int64_t examples) { return after_step(loss, examples); });
    if (graph_of(model_.loss).loss_scaling.has_value())
      logs["skipped_steps"] = skipped_steps() - pass_.skipped;
    if (!feeder.has_more()) pass_ = {.number = pass_.number + 1};
    for (const auto& [name, figure] :
         options_.validation ? trainer_.evaluate(*options_.validation) : Logs())
      logs["val_" + name] = figure;
    ++progress_.epoch;
    notify(&Callback::on_epoch);
    return logs;
  }

  Trainer& trainer_;
  const Model& model_;
  const data::Dataset& batches_;
  const FitOptions& options_;
  std::optional<std::int64_t> epochs_;
  Progress progress_;
  Pass pass_;
  std::optional<Resumer> resumer_;
};

std::vector<Logs> Trainer::fit(const data::Dataset& batches, const FitOptions& options) {
  require(model_.loss.defined() && HandleAccess::get(model_.train).node != nullptr,
          "fit needs a model with a loss and a train op");
  require(options.epochs.value_or(0) >= 0 && options.steps.value_or(0) >= 0,
          "fit cannot take a negative number of epochs or steps");
  GraphState& graph = graph_of(model_.loss);
  if (!loss_check_.defined() && !graph.loss_scaling.has_value()) {
    const ContextGuard plain(graph, graph.root());
    current_line() = port_of(model_.loss).node->source;
    loss_check_ = apply_one(loss_check_record(), {model_.loss});
  }
  return Fit(*this, batches, options).run();
}

Logs Trainer::evaluate(const data::Dataset& batches) {
  Feeder feeder(*this, batches.iterate(), model_.loss.defined() ? Values{model_.loss} : Values(),
                each_of(model_.metrics, &Metric::update), false);
  // A callback may ask for this in the middle of an epoch, whose totals must then go on.
  std::vector<std::pair<Variable, Tensor>> totals;
  for (const Variable& variable : in_epoch_ ? model_.inputs[0].graph().variables() : Variables()) {
    if (port_of(variable).node->get<VariableInfo>().options.holding == Holding::sync_on_read)
      totals.emplace_back(variable, session_->get(variable));
  }
  const auto restore = [&] {
    for (const auto& [variable, total] : totals) session_->set(variable, total);
  };
  Logs logs;
  try {
    Pass pass;
    logs = run_pass(feeder, pass, nullptr);
  } catch (...) {
    restore();
    throw;
  }
  restore();
  return logs;
}

std::vector<Tensor> Trainer::predict(const data::Dataset& batches) {
  require(!model_.outputs.empty(), "predict needs a model with outputs");
  std::vector<std::vector<Tensor>> parts(model_.outputs.size());
  for (Feeder feeder(*this, batches.iterate(), model_.outputs, {}, false); feeder.has_more();) {
    const std::vector<Tensor> outputs = feeder.run().first;
    for (std::size_t i = 0; i < outputs.size(); ++i) parts[i].push_back(outputs[i]);
  }
  require(!parts[0].empty(), "the dataset has no batches");
  std::vector<Tensor> outputs;
  std::ranges::transform(parts, std::back_inserter(outputs), joined);
  return outputs;
}

}  // namespace freshet
