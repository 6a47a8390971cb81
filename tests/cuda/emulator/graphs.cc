// Emulated capture and replay. A node holds its arguments as they were when it was captured, and
// nodes run in any order that their edges allow.
#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "tests/cuda/emulator/machine.h"

using namespace emulator;

struct CUgraphNode_st {
  std::size_t index;
  std::function<void()> action;
  std::vector<Access> accesses;
  bool is_convolution;
  std::vector<std::size_t> after{};
};

struct CUgraph_st {
  std::vector<CUstream_st*> streams;  // the origin first
  std::deque<CUgraphNode_st> nodes{};
  /// Of the node that comes next.
  std::vector<Access> accesses{};
  bool is_invalid = false;
};

struct CUgraphExec_st {
  int device;
  std::shared_ptr<const std::deque<CUgraphNode_st>> nodes;
  std::int64_t overlaps = 0;
};

namespace {

thread_local CUgraph_st* capturing = nullptr;

/// For each node, whether it comes after each earlier one.
std::vector<std::vector<std::uint64_t>> ancestors_in(const CUgraph_st& graph) {
  std::vector<std::vector<std::uint64_t>> all;
  for (const CUgraphNode_st& node : graph.nodes) {
    std::vector<std::uint64_t>& own = all.emplace_back((node.index / 64) + 1);
    own.back() = std::uint64_t{1} << (node.index % 64);
    for (const std::size_t earlier : node.after)
      std::ranges::transform(all[earlier], own, own.begin(), std::bit_or());
  }
  return all;
}

bool has(const std::vector<std::uint64_t>& set, std::size_t index) {
  return index / 64 < set.size() && ((set[index / 64] >> (index % 64)) & 1U) != 0;
}

bool conflict(const CUgraphNode_st& a, const CUgraphNode_st& b) {
  return std::ranges::any_of(a.accesses, [&](const Access& one) {
    return std::ranges::any_of(b.accesses, [&](const Access& other) {
      return (one.writes || other.writes) && one.overlaps(other);
    });
  });
}

/// Taking the newest node that is ready is what most likely shows a missing edge.
void run(const std::deque<CUgraphNode_st>& nodes, std::mt19937& random) {
  std::vector<std::vector<std::size_t>> before(nodes.size());
  std::vector<std::size_t> pending;
  std::set<std::size_t> ready;
  for (const CUgraphNode_st& node : nodes) {
    for (const std::size_t earlier : node.after) before[earlier].push_back(node.index);
    if (pending.emplace_back(node.after.size()) == 0) ready.insert(node.index);
  }
  while (!ready.empty()) {
    const std::size_t next =
        ready.extract(random() % 4 == 0 ? ready.begin() : std::prev(ready.end())).value();
    if (nodes[next].action) nodes[next].action();
    for (const std::size_t later : before[next]) {
      if (--pending[later] == 0) ready.insert(later);
    }
  }
}

void demand_joined(const CUgraph_st& graph) {
  if (graph.streams.size() == 1) return;
  const auto ancestors = ancestors_in(graph);
  for (const CUstream_st* stream : graph.streams) {
    for (const CUgraphNode_st* end : stream->ends) {
      demand(std::ranges::any_of(graph.streams[0]->ends,
                                 [&](const CUgraphNode_st* last) {
                                   return has(ancestors[last->index], end->index);
                                 }),
             "a stream has not been joined to the origin");
    }
  }
}

}  // namespace

void emulator::demand_capturable(std::string_view call) {
  static const std::set<std::string_view> kAllowed{"cudaSetDevice",
                                                   "cudaLaunchKernel",
                                                   "cudaMemsetAsync",
                                                   "cudaEventRecord",
                                                   "cudaStreamWaitEvent",
                                                   "cudaStreamEndCapture",
                                                   "cudaStreamGetCaptureInfo",
                                                   "cudaStreamUpdateCaptureDependencies",
                                                   "cublasSetStream_v2",
                                                   "cublasSetWorkspace_v2",
                                                   "cublasGemmStridedBatchedEx_64",
                                                   "cudnnSetStream"};
  if (capturing == nullptr || kAllowed.contains(call) || call.starts_with("cudnnConvolution") ||
      call.starts_with("cudnnBackend"))
    return;
  capturing->is_invalid = true;
  throw Violation("that is not allowed during a capture");
}

void emulator::capture(CUstream_st& stream, const Access& access) {
  stream.graph->accesses.push_back(access);
}

void emulator::capture(CUstream_st& stream, Operation operation) {
  CUgraph_st& graph = *stream.graph;
  demand(!graph.is_invalid, "the capture has been invalidated");
  CUgraphNode_st& node = graph.nodes.emplace_back(
      CUgraphNode_st{graph.nodes.size(), std::move(operation.action),
                     std::exchange(graph.accesses, {}), operation.is_convolution});
  for (const CUgraphNode_st* earlier : std::exchange(stream.ends, {&node}))
    node.after.push_back(earlier->index);
}

bool emulator::capture_record(CUevent_st& event, CUstream_st& stream) {
  event.graph = stream.graph;
  event.ends = stream.ends;
  if (stream.graph != nullptr) event.clock.clear();
  return stream.graph != nullptr;
}

bool emulator::capture_wait(CUstream_st& stream, const CUevent_st& event) {
  if (event.graph == nullptr && stream.graph == nullptr) return false;
  demand(event.graph != nullptr && event.graph == capturing,
         "the event was recorded outside this capture");
  if (std::exchange(stream.graph, event.graph) == nullptr) event.graph->streams.push_back(&stream);
  stream.ends.insert(stream.ends.end(), event.ends.begin(), event.ends.end());
  return true;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call(__func__, [&](Machine&) {
    demand(mode == cudaStreamCaptureModeThreadLocal,
           "only that mode leaves other threads alone, and is emulated");
    demand(Machine::usable(stream).graph == nullptr, "it is being captured");
    capturing = stream->graph = new CUgraph_st{{stream}};
  });
}

#if CUDART_VERSION >= 13000
#define EDGES(declaration) declaration,
#else
#define EDGES(declaration)
#endif

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t* dependencies,
                                                EDGES(const cudaGraphEdgeData* /*dependencyData*/)
                                                    std::size_t numDependencies,
                                                unsigned flags) {
  return runtime_call(__func__, [&](Machine&) {
    demand(stream->graph != nullptr && flags == cudaStreamSetCaptureDependencies,
           "only a captured stream's can be set");
    stream->ends.assign(dependencies, dependencies + numDependencies);
    demand(std::set(stream->ends.begin(), stream->ends.end()).size() == numDependencies,
           "a node is listed twice");
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus* captureStatus_out,
                                     unsigned long long* /*id_out*/, cudaGraph_t* /*graph_out*/,
                                     const cudaGraphNode_t** dependencies_out,
                                     EDGES(const cudaGraphEdgeData** /*edgeData_out*/)
                                         std::size_t* numDependencies_out) {
  return runtime_call(__func__, [&](Machine&) {
    if (stream->graph == nullptr) throw Violation("only a captured stream's is emulated");
    *captureStatus_out = stream->graph->is_invalid ? cudaStreamCaptureStatusInvalidated
                                                   : cudaStreamCaptureStatusActive;
    *dependencies_out = stream->ends.data();
    *numDependencies_out = stream->ends.size();
  });
}

// It ends the capture even if it fails.
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  std::unique_ptr<CUgraph_st> graph(std::exchange(capturing, nullptr));
  *pGraph = nullptr;
  const cudaError_t status = runtime_call(__func__, [&](Machine&) {
    demand(graph != nullptr && graph->streams[0] == stream,
           "this thread has not begun a capture on it");
    demand_joined(*graph);
    return graph->is_invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
  });
  const std::scoped_lock lock(Machine::get().mutex);
  for (CUstream_st* each : graph != nullptr ? graph->streams : std::vector<CUstream_st*>()) {
    each->graph = nullptr;
    each->ends.clear();
  }
  if (status == cudaSuccess) *pGraph = graph.release();
  return status;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return runtime_call(__func__, [&](Machine&) {
    const auto ancestors = ancestors_in(*graph);
    std::int64_t overlaps = 0;
    std::optional<std::size_t> last_convolution;
    for (const CUgraphNode_st& node : graph->nodes) {
      for (std::size_t earlier = 0; earlier < node.index; ++earlier) {
        if (has(ancestors[node.index], earlier)) continue;
        demand(!conflict(node, graph->nodes[earlier]),
               "no edge orders two nodes that use the same memory");
      }
      if (!node.is_convolution) continue;
      overlaps += has(ancestors[node.index], last_convolution.value_or(node.index)) ? 0 : 1;
      last_convolution = node.index;
    }
    *pGraphExec = new CUgraphExec_st{
        graph->streams[0]->device, std::make_shared<const std::deque<CUgraphNode_st>>(graph->nodes),
        overlaps};
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return runtime_call(__func__, [&](Machine& machine) {
    demand(graphExec->device == Machine::usable(stream).device, "the graph is of another device");
    // To other work it is one operation, which does not wait for itself.
    for (const bool writes : {false, true}) {
      for (const CUgraphNode_st& node : *graphExec->nodes) {
        for (const Access& access : node.accesses) {
          if (access.writes == writes)
            machine.access(*stream, access.address, access.bytes, writes);
        }
      }
    }
    machine.counts["kernel"] += std::ssize(*graphExec->nodes) - 1;
    machine.counts["overlap"] += graphExec->overlaps;
    machine.enqueue(*stream, {Operation::Kind::kernel, [nodes = graphExec->nodes, &machine] {
                                run(*nodes, machine.random);
                              }});
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime_call(__func__, [&](Machine&) { delete graph; });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  return runtime_call(__func__, [&](Machine&) { delete graphExec; });
}
