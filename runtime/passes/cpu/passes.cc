// The CPU's passes.
#include "runtime/passes/passes.h"

namespace freshet::internal {

const BackendPasses& cpu_passes() {
  static const BackendPasses all{
      .passes = {{"winograd", &Passes::winograd, choose_winograd},
                 {"split_rows", &Passes::split_rows, split_rows, true},
                 {"pack_weights", &Passes::hoist, pack_weights, true},
                 {"strided_products", &Passes::fuse, strided_products},
                 {"rematerialize", &Passes::rematerialize, rematerialize},
                 {"fuse", &Passes::fuse, fuse}},
      .largest_folded = 2048,  // a plan holds its constants for good
      .fuses_scalars = true};
  return all;
}

}  // namespace freshet::internal
