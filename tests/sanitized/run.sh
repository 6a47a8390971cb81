#!/bin/sh
# Runs the two programs of this folder from the given build folder, each in two halves side by side.
set -eu
export CUDA_VISIBLE_DEVICES= ASAN_OPTIONS=allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
export TSAN_OPTIONS="allocator_may_return_null=1 halt_on_error=1" GTEST_TOTAL_SHARDS=2
for program in asan_tests tsan_tests; do
  printf 'GTEST_SHARD_INDEX=%s\n' 0 1 | xargs -P 2 -I {} env {} "$1/bin/$program" --gtest_brief=1 \
    '--gtest_filter=-*LongChain*:*Scaling*:*Limits*:*Soak*:Misuse.Any*'
done
