// Early stopping, and TensorBoard.
#include <freshet/events.h>
#include <freshet/trainer.h>

#include <cmath>

#include "core/build/builder.h"
#include "core/build/scopes.h"
#include "core/tensor/utf8.h"
#include "runtime/train/first_process.h"

namespace freshet {

using namespace internal;

namespace {

/// The best epoch is kept in what checkpoints save, so that a resumed fit ends as a whole one
/// would.
struct BestEpoch {
  std::string key(const std::string& name) const {
    return message("early_stopping:{}:{}", valid_utf8(options.monitor), name);
  }

  bool maximizes(const Model& model) const {
    if (options.maximize) return *options.maximize;
    const auto monitors = [&](const std::string& name) {
      return under_scope(options.monitor, name) || under_scope(options.monitor, "val_" + name);
    };
    if (monitors("loss") || monitors("skipped_steps")) return false;
    std::string names = " loss";
    for (const Metric& metric : model.metrics) {
      names += " " + metric.name;
      if (!monitors(metric.name)) continue;
      require(metric.maximize.has_value(),
              "early stopping cannot tell whether more \"{}\" is better; set its option maximize",
              options.monitor);
      return *metric.maximize;
    }
    fail(
        "early stopping cannot monitor \"{}\"; the logs have:{}, and those after val_. For a "
        "figure that "
        "a callback adds, set the option maximize",
        options.monitor, names);
  }

  /// Those of the model and its optimizers.
  static Variables kept(const Progress& progress) {
    Variables all = progress.model.loss.graph().variables();
    std::erase_if(all, [](const Variable& variable) {
      return port_of(variable).node->get<VariableInfo>().owner == Owner::metric;
    });
    return all;
  }

  const Tensor* find(const Progress& progress, const std::string& name) const {
    const auto found = progress.saved.tensors.find(key(name));
    return found != progress.saved.tensors.end() ? &found->second : nullptr;
  }

  void stop_if_spent(Progress& progress) const {
    const Tensor* best = find(progress, "epoch");
    const std::int64_t since = progress.epoch - (best != nullptr ? best->item<std::int64_t>() : 0);
    progress.stop = progress.stop || (since > 0 && since >= options.patience);
  }

  void judge(Progress& progress) const {
    if (!progress.logs.contains(options.monitor)) {
      std::string names;
      for (const auto& [name, figure] : progress.logs) names += " " + name;
      fail("early stopping cannot monitor \"{}\"; the logs have:{}", options.monitor, names);
    }
    const double score = progress.logs[options.monitor] * (maximizes(progress.model) ? 1 : -1);
    const Tensor* best = find(progress, "score");
    if (std::isnan(score) || (best != nullptr && score <= best->item<double>() + options.min_delta))
      return stop_if_spent(progress);
    std::map<std::string, Tensor>& saved = progress.saved.tensors;
    saved[key("score")] = score;
    saved[key("epoch")] = progress.epoch;
    for (const Variable& variable : options.restore_best ? kept(progress) : Variables())
      saved[key("/" + variable.name())] = progress.session.get(variable);
  }

  void restore(Progress& progress) const {
    for (const Variable& variable : kept(progress)) {
      if (const Tensor* best = find(progress, "/" + variable.name()))
        progress.session.set(variable, best->to(variable.dtype()));
    }
  }

  EarlyStopping options;
};

}  // namespace

Callback early_stopping(const EarlyStopping& options) {
  require(options.patience >= 0 && options.min_delta >= 0,
          "early stopping cannot have a negative patience or min_delta");
  const BestEpoch best{options};
  return {.on_begin =
              [best](Progress& progress) {
                best.maximizes(progress.model);  // so that it fails before any step
                if (best.find(progress, "epoch") != nullptr) best.stop_if_spent(progress);
              },
          .on_epoch = [best](Progress& progress) { best.judge(progress); },
          .on_end = [best](Progress& progress) { best.restore(progress); }};
}

Callback tensorboard(const std::string& folder) {
  const auto writer = std::make_shared<std::optional<EventWriter>>();
  return internal::in_first_process(
      {.on_begin = [=](Progress& progress) { writer->emplace(folder, progress.step + 1); },
       .on_step =
           [=](Progress& progress) {
             (*writer)->scalar("step/loss", progress.loss, progress.step);
           },
       .on_epoch =
           [=](Progress& progress) {
             for (const auto& [name, figure] : progress.logs)
               (*writer)->scalar("epoch/" + name, figure, progress.step);
           }});
}

}  // namespace freshet
