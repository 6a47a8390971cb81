// All the library's ops that a graph can be built from. Each file of definitions lists its own.
#pragma once

#include "core/ir/registry.h"

namespace freshet::internal {

const Registry& library_ops();

Records activation_records();
Records attention_records();
Records channel_sum_records();
Records convolution_records();
Records elementwise_records();
Records indexing_records();
Records layout_records();
Records list_records();
Records loss_records();
Records matmul_records();
Records norm_records();
Records order_records();
Records pooling_records();
Records random_records();
Records recurrence_records();
Records reduction_records();
Records row_norm_records();
Records shape_records();
Records size_records();
Records softmax_records();
Records squares_records();

}  // namespace freshet::internal
