// Training progress.
#include "examples/support/progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <stdexcept>

namespace examples {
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

}  // namespace

Progress::Progress(std::int64_t steps, std::string unit)
    : steps_(steps), unit_(std::move(unit)), on_terminal_(isatty(STDOUT_FILENO) != 0) {}

Progress::~Progress() {
  if (line_is_open_) std::fputs("\n", stdout);
}

void Progress::step(double loss, std::int64_t items) {
  ++done_;
  if (!std::isfinite(loss)) {
    throw std::runtime_error(
        fmt::format("the loss is {} at step {}; try a lower --learning-rate", loss, done_));
  }
  items_ += items;
  loss_ += (loss - loss_) / static_cast<double>(std::min(done_, kAveragedSteps));
  const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
  const bool milestone = done_ * kLines / steps_ != (done_ - 1) * kLines / steps_;
  if (done_ == 1 || milestone ||
      seconds - shown_at_ >= (on_terminal_ ? kRedrawSeconds : kLineSeconds))
    show(seconds);
}

void Progress::show(double seconds) {
  shown_at_ = seconds;
  const bool finished = done_ == steps_;
  const double left = seconds * static_cast<double>(steps_ - done_) / static_cast<double>(done_);
  std::string line = fmt::format(
      "step {:>{}}/{}  loss {:.4f}  {:.{}f} {}/s  {} {}", done_, std::to_string(steps_).size(),
      steps_, loss_, static_cast<double>(items_) / seconds,
      static_cast<double>(items_) < 100 * seconds ? 1 : 0, unit_,
      clock_text(finished ? seconds : left), finished ? "in all" : "left");
  if (on_terminal_) {
    // A line that wrapped could not be drawn over, so the bar gives way in a narrow window.
    const std::int64_t room = terminal_width() - 1;
    const std::int64_t width = std::min(kWidestBar, room - std::ssize(line) - 3);
    if (width > 0)
      line = fmt::format("[{:<{}}] {}", std::string(width * done_ / steps_, '='), width, line);
    line = fmt::format("\r{}\x1b[K", line.substr(0, room));
  }
  line_is_open_ = on_terminal_ && !finished;
  fmt::print("{}{}", line, line_is_open_ ? "" : "\n");
  std::fflush(stdout);
}

}  // namespace examples
