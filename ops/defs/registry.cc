// Gathers the families of ops.
#include "ops/defs/registry.h"

namespace freshet::internal {

const Registry& library_ops() {
  static const Registry all = [] {
    Registry registry;
    for (const auto family :
         {activation_records,  attention_records, channel_sum_records, convolution_records,
          elementwise_records, indexing_records,  layout_records,      list_records,
          loss_records,        matmul_records,    norm_records,        order_records,
          pooling_records,     random_records,    recurrence_records,  reduction_records,
          row_norm_records,    shape_records,     size_records,        softmax_records,
          squares_records})
      registry.add(family());
    return registry;
  }();
  return all;
}

}  // namespace freshet::internal
