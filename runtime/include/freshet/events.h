// Event files for TensorBoard.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace freshet {
namespace internal {
class OutputFile;
}

/// Writes each call through to a new file in a folder, which `tensorboard --logdir` then shows.
class EventWriter {
 public:
  /// TensorBoard forgets what earlier files there have from `first_step` on.
  explicit EventWriter(const std::string& folder, std::int64_t first_step = 0);

  void scalar(const std::string& tag, double value, std::int64_t step) const;
  const std::string& path() const { return path_; }

 private:
  void write(std::int64_t step, const std::string& fields) const;

  std::string path_;
  std::shared_ptr<internal::OutputFile> file_;
};

}  // namespace freshet
