// Memory that stays with a thread.
#include "core/tensor/storage.h"
#include "ops/cpu/kernels.h"

namespace freshet::internal::cpu {

Tensor scratch(const KernelContext& c, DType dtype, const Shape& shape) {
  constexpr std::int64_t kBytes = 1 << 20;
  // A static object's destructor may run a step after the main thread's tensors are gone.
  thread_local bool is_gone = false;
  if (is_gone || byte_size(dtype, shape) > kBytes) return c.allocate(dtype, shape);
  thread_local std::array<Tensor, 2> own;
  thread_local const std::unique_ptr<bool, void (*)(bool*)> at_exit(
      &is_gone, [](bool* flag) { *flag = true; });
  for (Tensor& each : own) {
    if (TensorAccess::storage(each) == nullptr) each = uninitialized(u8, {kBytes});
    if (!is_unique(each)) continue;
    TensorAccess::storage(each)->retain();
    return TensorAccess::adopt(TensorAccess::storage(each), raw<void>(each), dtype, shape);
  }
  return c.allocate(dtype, shape);
}

}  // namespace freshet::internal::cpu
