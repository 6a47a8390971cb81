// Groups the partial sums that are added up.
#include "distribute/mirror/buckets.h"

#include <algorithm>

#include "core/tensor/elements.h"
#include "core/tensor/storage.h"

namespace freshet::internal {
namespace {

/// A sum that is needed more than this many nodes later, as a weight's gradient is, goes in no
/// bucket with those that the next nodes wait for, as a norm's moments.
constexpr std::ptrdiff_t kSoon = 64;

struct Bucket {
  Ports ports;
  Reduction span;
  std::size_t bytes;
};

}  // namespace

DType dtype_for_sums(DType dtype) {
  if (is_half(dtype)) return f32;
  if (dtype == u8 || dtype == i8)
    return i32;  // some MPIs saturate bytes, where they should wrap around
  return dtype == boolean ? u8 : dtype;
}

Buckets make_buckets(const Analysis& analysis, Symbols& symbols, std::size_t most_bytes) {
  std::vector<std::pair<Port, Reduction>> all(analysis.reductions.begin(),
                                              analysis.reductions.end());
  // Every process must come to the same buckets, so no address may decide the order.
  std::ranges::sort(all, {}, [](const auto& each) {
    return std::tuple{each.second.ready, each.first.node->id, each.first.index};
  });
  std::vector<Bucket> buckets;
  std::map<std::tuple<const Frame*, DType, bool>, std::size_t> open;
  for (const auto& [port, span] : all) {
    const Type& type = analysis.type(port);
    const DType dtype = dtype_for_sums(type.dtype);
    // A sum whose size may change goes alone.
    const bool is_fixed =
        type.shape.known() && symbols.used_by([&](const Binding& b) { b(type.shape); }) == 0;
    const std::size_t bytes = is_fixed ? byte_size(dtype, type.shape) : 0;
    const auto kind = std::tuple{port.node->frame, dtype, span.needed - span.ready <= kSoon};
    Bucket* last = bytes > 0 && open.contains(kind) ? &buckets[open[kind]] : nullptr;
    if (last != nullptr && span.ready < last->span.needed && last->bytes + bytes <= most_bytes) {
      last->ports.push_back(port);
      last->span = {span.ready, std::min(last->span.needed, span.needed)};
      last->bytes += bytes;
      continue;
    }
    if (bytes > 0) open[kind] = buckets.size();
    buckets.push_back({{port}, span, bytes});
  }
  Buckets placed;
  for (const Bucket& bucket : buckets)
    placed[{bucket.ports.front().node->frame, bucket.span.ready}].push_back(bucket.ports);
  return placed;
}

}  // namespace freshet::internal
