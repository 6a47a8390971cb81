// The sums for each channel that norms are made of.
#include <freshet/math.h>

#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/records.h"
#include "ops/defs/registry.h"

FRESHET_KERNELS(centered_sums)

namespace freshet::internal {
namespace {

Types infer_centered_sums(const Signature& s) {
  require_float(s, 0);
  const Shape channels{s.shape(0)[-1]};
  for (std::size_t i = 1; i < s.inputs.size(); ++i) {
    require_same_dtype(s, 0, i);
    require(compatible(s.shape(i), i == 2 ? s.shape(0) : channels), "{} does not go with {}",
            s.shape(i), s.shape(0));
  }
  return Types(2, {s.dtype(0), channels});
}

Values centered_sums_gradient(const Backward& b) {
  const Values& in = b.inputs;
  const Value da = ((in[2] - in[3]) * b.gradients[1]) + b.gradients[0];
  const Value db = (in[0] - in[1]) * b.gradients[1];
  return {da, -sum_to_shape(da, shape_of(in[1])), db, -sum_to_shape(db, shape_of(in[3]))};
}

/// A reduction, and then a broadcast of its result.
template <Kernel (*Reduce)(Fold, const Type&, const Shape&),
          Kernel (*Copy)(const StridedCopies&, const Signature&)>
Kernel shard_sums_kernel(const Signature& s) {
  const Type sums{s.dtype(0), {s.shape(0)[-1]}};
  const Signature spreading{s.attributes, {sums}, s.outputs};
  return [sums, reduce = Reduce(Fold::sum, s.inputs[0], sums.shape),
          repeat = Copy(broadcast_copies(spreading), spreading)](const KernelContext& c) {
    std::array tensors{c.input_tensor(0), c.allocate(sums.dtype, sums.shape), c.output_tensor(0)};
    cpu::run_on(c, reduce, std::span(tensors).first(2), 1);
    cpu::run_on(c, repeat, std::span(tensors).last(2), 1);
  };
}

/// The one primitive whose result depends on the replicas. It is its own adjoint.
const Primitive& shard_sums_record() {
  static const Primitive record{
      .name = "shard_sums",
      .infer =
          [](const Signature& s) {
            require_float(s, 0);
            require_axis(s, 0);
            return Types{s.inputs[0]};
          },
      .gradient = [](const Backward& b) { return Values{shard_sums(b.gradients[0], b.inputs[1])}; },
      .split =
          [](const Splits& s) {
            return splits_rows(s) && s.shardings[1] == s.sharding() ? all_alike(s)
                                                                    : MaybeSharding();
          },
      .cpu = cpu::in_f32(shard_sums_kernel<cpu::reduce, cpu::strided_copy>),
      .cuda = FRESHET_IF_CUDA(shard_sums_kernel<cuda::reduce, cuda::strided_copy>)};
  return record;
}

}  // namespace

const Primitive& centered_sums_record() {
  static const Primitive record{.name = "centered_sums",
                                .infer = infer_centered_sums,
                                .gradient = centered_sums_gradient,
                                .split =
                                    [](const Splits& s) {
                                      const int axis = s.sharding().axis;
                                      return splits_rows(s) ? s.along({axis, kWhole, axis},
                                                                      {kPartial, kPartial})
                                                            : MaybeSharding();
                                    },
                                .cpu = cpu::in_f32(cpu::centered_sums),
                                .cuda = FRESHET_IF_CUDA(cuda::centered_sums),
                                .traits = {.pure = true}};
  return record;
}

Values centered_sums(const Value& a, const Value& a_center, const Value& b, const Value& b_center) {
  return freshet::apply(centered_sums_record(), {a, a_center, b, b_center});
}

Value shard_sums(const Value& x, const Value& like) {
  return apply_one(shard_sums_record(), {x, like});
}

Records channel_sum_records() { return {&centered_sums_record(), &shard_sums_record()}; }

}  // namespace freshet::internal
