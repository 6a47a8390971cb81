// The second half of mirroring: a new graph with a copy of each node for each replica.
//
// The replicas share its frames, so they go through a loop together, on the first one's predicate.
#pragma once

#include "distribute/mirror/analysis.h"
#include "distribute/mirror/buckets.h"
#include "distribute/mirror/exchange.h"
#include "runtime/session/replication.h"

namespace freshet::internal {

struct RewriteOptions {
  const Replicas& replicas;
  const Transports& transports;
  const Planning& planning;
  std::size_t bucket_bytes;
};

Replicated rewrite(const Rewritten& inlined, const Analysis& analysis,
                   const RewriteOptions& options);

}  // namespace freshet::internal
