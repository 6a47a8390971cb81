// Running one graph on several devices and hosts.
#pragma once

#include <freshet/session.h>

namespace freshet {

struct MirrorOptions {
  /// How long a run waits on a collective before it takes another rank or NCCL for dead.
  std::chrono::duration<double> timeout = std::chrono::minutes(5);
  /// The most bytes that are reduced together.
  std::size_t bucket_bytes = std::size_t{25} << 20U;
};

/// A replica on each device; by default on every GPU, or else on the CPU. Together they compute
/// what one device would on the whole batch.
///
/// Under mpirun, the devices are this process's, by default its share of its host's GPUs. All
/// processes must make the same sessions and runs, with the same feeds, and each computes on its
/// rows.
Strategy mirrored(const std::vector<std::string>& devices = {}, const MirrorOptions& options = {});

/// `x`, split over the replicas along `axis` as a fed batch is. For a batch that the graph makes.
Value as_batch(const Arg& x, int axis = 0);

/// This process's number among those that mpirun started, and how many there are; else 0 and 1.
int process_rank();
int process_count();

}  // namespace freshet
