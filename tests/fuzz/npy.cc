// Fuzzes the NPY reader, and gzip under it.
#include <freshet/data.h>

#include "tests/fuzz/harness.h"

void fuzz(std::string_view input) { fuzz_array(fr::data::read_npy, input); }
