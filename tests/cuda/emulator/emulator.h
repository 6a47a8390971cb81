// What tests may ask of the CUDA emulator, which stands in for the runtime, NVRTC, cuBLAS,
// cuDNN and NCCL.
//
// It follows those libraries' documented contracts and refuses whatever they leave undefined. Its
// streams run late, in a seeded random order that only events constrain (FRESHET_EMULATOR_SEED).
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace emulator {

struct Settings {
  int driver = 13000;
  int devices = 4;
  std::size_t memory_per_device = std::size_t{80} << 30U;
  /// Kernels are not started, as if they were slow. Copies still are, if they wait for none.
  bool holds_kernels = false;
  /// Work is checked and not done, and memory has no contents. It lets sizes be huge.
  /// FRESHET_EMULATOR_DRY sets it from the start.
  bool dry = false;
  bool has_convolutions = true;
  /// How NCCL goes wrong: it does not start, or its collectives never end, with an error or
  /// without.
  enum class Nccl : std::uint8_t { works, does_not_start, fails, hangs } nccl = Nccl::works;
  /// Unless it is 0, a launch blocks while its stream has more than this waiting, as a driver's
  /// does.
  std::int64_t blocks_after = 0;
  /// Whether cuDNN's graph API has any.
  bool has_engines = true;
  /// Unless they are 0: what cuDNN answers when it is asked for algorithms, and the CUDA it is for.
  int heuristic_status = 0;
  int cudnn_runtime = 0;
  /// Every call fails, as after an illegal address.
  bool broken = false;
};

/// Changes the settings while it lives.
class With {
 public:
  explicit With(const Settings& settings);
  With(const With&) = delete;
  With& operator=(const With&) = delete;
  With(With&&) = delete;
  With& operator=(With&&) = delete;
  ~With();

 private:
  Settings before_;
};

/// Makes one call fail: that many from now, of those that may, and of that name if one is given.
/// Gives whether the one asked for before was reached. 0 asks for none.
bool fail_call(std::int64_t number, const std::string& name = {});

/// How often a function was called. Also "upload", "download", and these, in graphs too:
///
///   kernel   a kernel or a memset
///   overlap  a convolution that nothing orders after the one before it
///   wait     the host has seen the GPU finish all its kernels
///
/// With FRESHET_EMULATOR_NVRTC, the real NVRTC also compiles each generated kernel, for sm_80,
/// sm_90 and sm_100. That counts as "compiled", and as "local memory" too if ptxas reports any.
std::int64_t count_of(const std::string& what);
/// Runs all that can run, and gives the number of copies that are left.
std::int64_t copies_left();
/// The bytes of device memory that are allocated.
std::size_t bytes_allocated();
/// The most there have been since the last call.
std::size_t take_peak_bytes();

/// The contracts that were broken since the last call. Any left at exit fail the program.
std::vector<std::string> take_violations();

}  // namespace emulator
