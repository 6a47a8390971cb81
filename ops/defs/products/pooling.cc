// Pooling. Each kind is linear in its first input, and has an adjoint that spreads gradients back.
// The second input is the image whose maxima choose the elements, or for an average its shape.
#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/products/window.h"
#include "ops/defs/registry.h"

namespace freshet {

using namespace internal;

namespace {

const Primitive& pool_record(bool is_max, bool spreads);

Primitive make_record(PoolPass pass, Primitive record) {
  record.attributes = Pool{1, {}};
  record.infer = [pass](const Signature& s) {
    require_float(s, 0);
    if (pass.is_max) require_same_dtype(s, 0, 1);
    const Shape output = pooling_window(s.shape(1), s.get<Pool>()).output();
    require(compatible(s.shape(0), pass.spreads ? output : s.shape(1)),
            "{} does not go with the image {}", s.shape(0), s.shape(1));
    return Types{{s.dtype(0), pass.spreads ? s.shape(1) : output}};
  };
  record.gradient = [pass](const Backward& b) {
    return freshet::apply(pool_record(pass.is_max, !pass.spreads), {b.gradients[0], b.inputs[1]},
                          b.attributes);
  };
  record.split = [](const Splits& s) { return s.along({0, 0}, {0}); };
  const auto make = [pass](const Signature& s) {
    const auto& attributes = s.get<Pool>();
    return cpu::pooling(pass, pooling_window(s.shape(1), attributes),
                        attributes.options.count_padding, s.dtype(0));
  };
  record.cpu = [=](const Signature& s) {
    return s.dtype(0) == bf16 && !pass.spreads ? make(s) : cpu::in_f32(make)(s);
  };
  record.cuda = FRESHET_IF_CUDA([pass](const Signature& s) {
    const auto& attributes = s.get<Pool>();
    return cuda::pooling(pass, pooling_window(s.shape(1), attributes),
                         attributes.options.count_padding, s.dtype(0));
  });
  record.traits.pure = true;
  return record;
}

const Primitive& pool_record(bool is_max, bool spreads) {
  static const std::array records{make_record({false, false}, {.name = "avg_pool"}),
                                  make_record({false, true}, {.name = "avg_pool_gradient"}),
                                  make_record({true, false}, {.name = "max_pool"}),
                                  make_record({true, true}, {.name = "max_pool_gradient"})};
  return records.at((is_max ? 2 : 0) + (spreads ? 1 : 0));
}

}  // namespace

Value max_pool(const Arg& x, Size2 window, const PoolOptions& options) {
  return apply_one(pool_record(true, false), {x, x}, Pool{window, options});
}

Value avg_pool(const Arg& x, Size2 window, const PoolOptions& options) {
  return apply_one(pool_record(false, false), {x, shape_of(x)}, Pool{window, options});
}

Records internal::pooling_records() {
  return {&pool_record(false, false), &pool_record(false, true), &pool_record(true, false),
          &pool_record(true, true)};
}

}  // namespace freshet
