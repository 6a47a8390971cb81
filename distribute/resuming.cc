// A fit's position in its checkpoints, and signals.
#include "distribute/resuming.h"

#include <fmt/format.h>

#include <charconv>

#include "core/message.h"
#include "runtime/session_state.h"
#include "runtime/storage/output_file.h"

namespace freshet::internal {
namespace {

/// The process's handlers of SIGINT and SIGTERM, for as long as any fit wants them.
class Signals {
 public:
  static void watch() {
    const std::scoped_lock lock(mutex_);
    if (watchers_++ > 0) return;
    caught_ = 0;
    struct sigaction action{};
    action.sa_handler = [](int number) { caught_ = number; };
    action.sa_flags = SA_RESTART | SA_RESETHAND;  // a second one ends the process as usual
    for (std::size_t i = 0; i < kNumbers.size(); ++i) sigaction(kNumbers[i], &action, &before_[i]);
  }

  static void unwatch() {
    const std::scoped_lock lock(mutex_);
    if (--watchers_ > 0) return;
    for (std::size_t i = 0; i < kNumbers.size(); ++i) sigaction(kNumbers[i], &before_[i], nullptr);
  }

  static int caught() { return caught_; }

 private:
  static constexpr std::array kNumbers{SIGINT, SIGTERM};
  static inline std::mutex mutex_;
  static inline int watchers_ = 0;
  static inline std::array<struct sigaction, 2> before_{};
  static inline std::atomic<int> caught_ = 0;
};

void for_each_field(Progress& progress, Pass& pass, const auto& visit) {
  visit("fit.step", progress.step);
  visit("fit.epoch", progress.epoch);
  visit("fit.pass", pass.number);
  visit("fit.batches", pass.batches);
  visit("fit.loss_total", pass.total);
  visit("fit.examples", pass.examples);
  visit("fit.skipped", pass.skipped);
}

}  // namespace

Resumer::Resumer(const CheckpointOptions& options, Progress& progress, Pass& pass)
    : options_(options),
      checkpoints_(options.folder, options.keep),
      progress_(progress),
      pass_(pass) {
  require(options.every_steps >= 0 && options.every.count() >= 0,
          "checkpoints cannot be a negative time or number of steps apart");
  make_folder(options.folder);
  if (std::optional<TensorFile> saved = checkpoints_.restore(progress.session)) {
    progress.saved = std::move(*saved);
    for_each_field(progress, pass, [&](const char* key, auto& field) {
      const auto entry = progress.saved.metadata.extract(key);
      const std::string text = entry.empty() ? "" : entry.mapped();
      require(std::from_chars(text.data(), text.data() + text.size(), field).ec == std::errc(),
              "cannot resume from \"{}\": its checkpoint was not written by fit; use "
              "load_checkpoint, and another folder",
              options.folder);
    });
    progress.resumed = true;
  }
  for (const auto& [key, text] : options.metadata) progress.saved.metadata[key] = text;
  SessionState& session = SessionAccess::state(progress.session);
  const std::int64_t spread =
      session.largest_of_all(progress.step) + session.largest_of_all(-progress.step);
  require(spread == 0,
          "the processes found different checkpoints in \"{}\"; they must share that folder",
          options.folder);
  if (options.on_signals) Signals::watch();
}

Resumer::~Resumer() {
  if (options_.on_signals) Signals::unwatch();
}

void Resumer::save_if_due(bool now) {
  const bool is_due = options_.every_steps > 0 ? progress_.step % options_.every_steps == 0
                                               : Clock::now() - saved_at_ >= options_.every;
  const int signal = options_.on_signals ? Signals::caught() : 0;
  // Processes have their own clocks and signals, and must all do the same.
  const std::int64_t reason = SessionAccess::state(progress_.session)
                                  .largest_of_all(signal > 0      ? signal
                                                  : is_due || now ? 0
                                                                  : -1);
  if (reason >= 0) save();
  if (reason > 0)
    throw Interrupted(
        message("interrupted after step {}, which \"{}\" holds", progress_.step, last_path_),
        static_cast<int>(reason));
}

void Resumer::save() {
  TensorFile extras = progress_.saved;
  for_each_field(progress_, pass_, [&](const char* key, auto field) {
    extras.metadata[key] = fmt::to_string(field);
  });
  last_path_ = checkpoints_.save(progress_.session, progress_.step, extras);
  saved_at_ = Clock::now();
}

}  // namespace freshet::internal
