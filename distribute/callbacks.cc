// Early stopping, and TensorBoard.
#include <freshet/events.h>
#include <freshet/mirrored.h>
#include <freshet/trainer.h>

#include <cmath>

#include "core/message.h"

namespace freshet {

using namespace internal;

// The best epoch is kept in what checkpoints save, so that a resumed fit ends as a whole one would.
Callback early_stopping(const EarlyStopping& options) {
  require(options.patience >= 0 && options.min_delta >= 0,
          "early stopping cannot have a negative patience or min_delta");
  const std::string prefix = message("early_stopping:{}:", options.monitor);
  const auto stop_if_spent = [=](Progress& progress) {
    const auto best = progress.saved.tensors.find(prefix + "epoch");
    const std::int64_t since =
        progress.epoch -
        (best != progress.saved.tensors.end() ? best->second.item<std::int64_t>() : 0);
    progress.stop = progress.stop || (since > 0 && since >= options.patience);
  };
  const auto on_epoch = [=](Progress& progress) {
    if (!progress.logs.contains(options.monitor)) {
      std::string names;
      for (const auto& [name, figure] : progress.logs) names += " " + name;
      fail("early stopping cannot monitor \"{}\"; the logs have:{}", options.monitor, names);
    }
    std::map<std::string, Tensor>& saved = progress.saved.tensors;
    const double score = progress.logs[options.monitor] * (options.maximize ? 1 : -1);
    const auto best = saved.find(prefix + "score");
    if (std::isnan(score) ||
        (best != saved.end() && score <= best->second.item<double>() + options.min_delta))
      return stop_if_spent(progress);
    saved[prefix + "score"] = score;
    saved[prefix + "epoch"] = progress.epoch;
    for (const Variable& variable :
         options.restore_best ? progress.model.loss.graph().variables() : Variables())
      saved[prefix + "/" + variable.name()] = progress.session.get(variable);
  };
  const auto on_end = [=](Progress& progress) {
    for (const Variable& variable : progress.model.loss.graph().variables()) {
      const auto best = progress.saved.tensors.find(prefix + "/" + variable.name());
      if (best != progress.saved.tensors.end()) progress.session.set(variable, best->second);
    }
  };
  const auto on_begin = [=](Progress& progress) {
    if (progress.saved.tensors.contains(prefix + "epoch")) stop_if_spent(progress);
  };
  return {.on_begin = on_begin, .on_epoch = on_epoch, .on_end = on_end};
}

Callback tensorboard(const std::string& folder) {
  if (process_rank() > 0) return {};
  const auto writer = std::make_shared<std::optional<EventWriter>>();
  return {
      .on_begin = [=](Progress& progress) { writer->emplace(folder, progress.step + 1); },
      .on_step =
          [=](Progress& progress) { (*writer)->scalar("step/loss", progress.loss, progress.step); },
      .on_epoch =
          [=](Progress& progress) {
            for (const auto& [name, figure] : progress.logs)
              (*writer)->scalar("epoch/" + name, figure, progress.step);
          }};
}

}  // namespace freshet
