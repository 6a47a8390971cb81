// Training progress: a bar on a terminal, and plain lines anywhere else.

#include <fmt/format.h>
#include <freshet/trainer.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "runtime/train/first_process.h"

namespace freshet {
namespace {

constexpr double kRedrawSeconds = 0.1;
constexpr double kLineSeconds = 30;
constexpr std::int64_t kLines = 10;
constexpr std::int64_t kAveragedSteps = 20;
constexpr std::int64_t kWidestBar = 30;

std::int64_t terminal_width() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string clock_text(double seconds) {
  const std::int64_t whole = std::llround(seconds);
  return whole < 3600 ? fmt::format("{}:{:02}", whole / 60, whole % 60)
                      : fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

class Bar {
 public:
  explicit Bar(ProgressBarOptions options) : options_(std::move(options)) {}
  Bar(const Bar&) = delete;
  Bar& operator=(const Bar&) = delete;
  Bar(Bar&&) = delete;
  Bar& operator=(Bar&&) = delete;
  ~Bar() { end_line(); }  // in case training ended with an error

  void begin(const Progress& progress) {
    run_ = {.first_step = progress.step};
    // mpirun gives its processes a terminal, wherever its own output goes.
    on_terminal_ = isatty(STDOUT_FILENO) != 0 &&
                   !internal::SessionAccess::state(progress.session).spans_processes();
    if (progress.resumed) fmt::print("resuming after step {}\n", progress.step);
  }

  void step(const Progress& progress) {
    run_.items += static_cast<double>(progress.examples * options_.per_example);
    if (std::isfinite(progress.loss))
      run_.loss += (progress.loss - run_.loss) /
                   static_cast<double>(std::min(++run_.losses, kAveragedSteps));
    const double seconds = std::chrono::duration<double>(Clock::now() - run_.start).count();
    const std::int64_t total = progress.total_steps.value_or(0);
    const bool milestone =
        total > 0 && progress.step * kLines / total != (progress.step - 1) * kLines / total;
    if (progress.step == run_.first_step + 1 || milestone ||
        seconds - run_.shown_at >= (on_terminal_ ? kRedrawSeconds : kLineSeconds))
      show(progress.step, total, run_.shown_at = seconds);
  }

  void epoch(const Progress& progress) {
    if (!options_.shows_epochs) return;
    std::string line = fmt::format(
        "{}epoch {}", std::exchange(line_is_open_, false) ? "\r\x1b[K" : "", progress.epoch);
    for (const auto& [name, figure] : progress.logs)
      line += fmt::format("  {} {:.4f}", escaped(name), figure);
    fmt::print("{}\n", line);
    std::fflush(stdout);
  }

  void end_line() {
    if (std::exchange(line_is_open_, false)) std::fputs("\n", stdout);
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Run {
    std::int64_t first_step = 0;
    Clock::time_point start = Clock::now();
    double items = 0;
    double loss = 0;  // a moving average
    std::int64_t losses = 0;
    double shown_at = 0;
  };

  /// `total` is 0 if it is not known.
  void show(std::int64_t done, std::int64_t total, double seconds) {
    const std::string of = total > 0 ? fmt::format("/{}", total) : "";
    const double rate = run_.items / seconds;
    const double left =
        seconds * static_cast<double>(total - done) / static_cast<double>(done - run_.first_step);
    std::string line = fmt::format(
        "step {:>{}}{}  loss {:.4f}  {:.{}f} {}/s  {} {}", done, std::to_string(total).size(), of,
        run_.loss, rate, rate < 100 ? 1 : 0, escaped(options_.unit),
        clock_text(done < total ? left : seconds), done < total ? "left" : "in all");
    if (on_terminal_) {
      // A line that wrapped could not be drawn over, so the bar gives way in a narrow window.
      const std::int64_t room = terminal_width() - 1;
      const std::int64_t width = std::min(kWidestBar, room - std::ssize(line) - 3);
      if (width > 0 && done <= total)
        line = fmt::format("[{:<{}}] {}", std::string(width * done / total, '='), width, line);
      line = fmt::format("\r{}\x1b[K", line.substr(0, room));
    }
    line_is_open_ = on_terminal_ && done != total;
    fmt::print("{}{}", line, line_is_open_ ? "" : "\n");
    std::fflush(stdout);
  }

  ProgressBarOptions options_;
  bool on_terminal_ = false;
  bool line_is_open_ = false;
  Run run_;
};

}  // namespace

Callback progress_bar(const ProgressBarOptions& options) {
  const auto bar = std::make_shared<Bar>(options);
  return internal::in_first_process({[bar](Progress& progress) { bar->begin(progress); },
                                     [bar](Progress& progress) { bar->step(progress); },
                                     [bar](Progress& progress) { bar->epoch(progress); },
                                     [bar](Progress&) { bar->end_line(); }});
}

}  // namespace freshet
