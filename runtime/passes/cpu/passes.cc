// The CPU's passes.
#include "runtime/passes/passes.h"

namespace freshet::internal {

const BackendPasses& cpu_passes() {
  static const BackendPasses all{
      .passes = {{"winograd", &Passes::winograd, choose_winograd},
                 {"split_rows", &Passes::split_rows, split_rows, true},
                 {"pack_weights", &Passes::hoist, pack_weights},
                 {"strided_products", &Passes::fuse, strided_products},
                 {"epilogues", &Passes::fuse, add_epilogues},
                 {"keep_settled", &Passes::hoist, keep_settled},
                 {"bands", &Passes::fuse, join_bands},
                 {"rematerialize", &Passes::rematerialize, rematerialize},
                 {"moments", &Passes::fuse, join_moments},
                 {"fuse", &Passes::fuse, fuse}},
      .largest_folded = 2048,  // a plan holds its constants for good
      .launches = false};
  return all;
}

}  // namespace freshet::internal
