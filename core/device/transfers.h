// Moving tensors between the host and GPUs, and the errors that GPU kernels send back.
#pragma once

#include <mutex>
#include <vector>

#include "core/device/device.h"
#include "core/device/fault.h"

namespace freshet::internal {

/// Starts copying a tensor or a list to a GPU, or to the host for null, unless it is there.
Tensor copy_to(Accelerator* memory, const Tensor& tensor, bool is_brief = false);
/// Whether such a copy to the host is complete. It never waits.
bool has_arrived(const Tensor& copy);
/// A copy that has arrived, moved out of its staging buffer into `host`'s memory.
Tensor landed(const Tensor& copy, Device& host);

/// The faults of one run. A kernel cannot throw on a GPU: it notes the fault and goes on with
/// zeros. The notes go to the host ahead of every value, so no such zero is ever seen there.
class Faults {
 public:
  /// The note for the kernels on `stream`, which is null for a batch. `make` gives a new one,
  /// filled with zeros.
  Tensor note_for(const void* stream, const std::function<Tensor()>& make);
  /// Starts copying the notes given out so far to the host.
  void collect();
  /// Throws the error of any note that has arrived, and gives whether all have.
  bool check();

 private:
  /// Never held while a GPU is called, since kernels ask for notes under its lock.
  std::mutex open_mutex_;
  std::map<const void*, Tensor> open_;
  std::mutex collected_mutex_;
  std::vector<Tensor> collected_;
};

}  // namespace freshet::internal
