// What a product does with its sums while they are in the first-level cache.
#include <algorithm>

#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/cpu/products/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/products/epilogue.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/products/epilogue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

template <class Residual, class Out, bool HasPairs>
void finish(const Epilogue& e, const float* sums, Index pitch, std::span<const Index> at,
            Index first, Index count) {
  auto* out = static_cast<Out*>(e.out) + first;
  Index i = 0;
  for (; i + kPanel <= count; i += kPanel) {
    const Columns<Residual> left(e, first + i, P::kLanes);
    const Columns<Residual> right(e, first + i + P::kLanes, P::kLanes);
    for (const float* from = sums + i; const Index row : at) {
      store_both<HasPairs>(left(P::load(from), row), right(P::load(from + P::kLanes), row),
                           out + row + i);
      from += pitch;
    }
  }
  for (; i < count; i += P::kLanes) {
    const Columns<Residual> rest(e, first + i, count - i);
    for (const float* from = sums + i; const Index row : at) {
      store(rest(P::load(from, count - i), row), out + row + i, count - i);
      from += pitch;
    }
  }
}

template <class Out, bool HasPairs>
auto finish_for(DType residual) {
  return residual == f32    ? finish<float, Out, HasPairs>
         : residual == bf16 ? finish<BFloat16, Out, HasPairs>
                            : finish<void, Out, HasPairs>;
}

decltype(Epilogue::finish) choose_finish(DType residual, DType out) {
  if (out == f32) return finish_for<float, false>(residual);
  if (gemm().has_pairs) return finish_for<BFloat16, kMayHavePairs>(residual);
  return finish_for<BFloat16, false>(residual);
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(choose_finish);

Epilogue::Epilogue(const KernelContext& c, const Extras& extras)
    : finish(HWY_DYNAMIC_DISPATCH(choose_finish)(
          extras.residual > 0 ? c.input_tensor(extras.residual).dtype() : DType::none,
          c.output_tensor(0).dtype())),
      offset(extras.offset > 0 ? c.input<float>(extras.offset) : nullptr),
      scale(extras.scale > 0 ? c.input<float>(extras.scale) : nullptr),
      shift(extras.shift > 0 ? c.input<float>(extras.shift) : nullptr),
      residual(extras.residual > 0 ? c.input<void>(extras.residual) : nullptr),
      low(static_cast<float>(extras.low)),
      high(static_cast<float>(extras.high)),
      out(c.output<void>(0)),
      residual_bytes(extras.residual == 0                             ? 0
                     : c.input_tensor(extras.residual).dtype() == f32 ? 4
                                                                      : 2),
      out_bytes(c.output_tensor(0).dtype() == f32 ? 4 : 2),
      is_plain(!extras.has_epilogue() && c.output_tensor(0).dtype() == f32) {}

}  // namespace freshet::internal::cpu
#endif
