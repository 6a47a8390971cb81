// The CPU device.
#include "core/device/cpu/device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "core/device/memory_pool.h"
#include "core/tensor/storage.h"

namespace freshet::internal {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20U;

void* system_allocate(std::size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, bytes >= kHugePage ? kHugePage : kAlignment, bytes) != 0) {
    return nullptr;
  }
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);  // a hint, which may be refused
#endif
  return memory;
}

void discard(void* memory, std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  if (std::align(page, page, memory, bytes) != nullptr)
    madvise(memory, bytes / page * page, MADV_DONTNEED);
}

class CpuDevice final : public Device {
 public:
  Tensor allocate(DType dtype, const Shape& shape) override { return pool_.allocate(dtype, shape); }
  void trim() override { pool_.trim(); }
  MemoryStats memory() const override { return pool_.stats(); }
  void reset_peak_memory() override { pool_.stats(true); }

 private:
  MemoryPool pool_{{system_allocate, &std::free, discard}};
};

}  // namespace

std::shared_ptr<Device> make_cpu_device() { return std::make_shared<CpuDevice>(); }

}  // namespace freshet::internal
