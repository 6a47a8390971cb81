// Recording runs, and writing the record out.
#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/tensor/message.h"
#include "core/tensor/storage.h"
#include "runtime/exec/recorder.h"

namespace freshet {
namespace internal {

struct TraceState {
  /// A row of the timeline: a thread of the host, or a stream of a GPU.
  using Track = std::pair<std::string, std::string>;
  struct Span {
    const std::string* op;
    const std::string* node;
    const std::string* outputs;
    const std::string* device;
    int track;
    double start;  // both in microseconds
    double duration;
    std::size_t in_use;
  };

  const std::string* intern(std::string text) { return &*strings.insert(std::move(text)).first; }
  int track(const Track& name) { return tracks.emplace(name, tracks.size()).first->second; }

  std::size_t max_kernels = 0;
  std::chrono::steady_clock::time_point origin = std::chrono::steady_clock::now();
  std::mutex mutex;
  std::set<std::string> strings;
  std::map<std::thread::id, int> threads;
  std::map<Track, int> tracks;
  std::vector<Span> spans;
  std::size_t kernels = 0;
  std::map<std::string, OpTotal> totals;
};

namespace {

using Microseconds = std::chrono::duration<double, std::micro>;

std::string list_of(const Types& types) {
  std::string text;
  for (const Type& type : types) text += (text.empty() ? "" : ", ") + to_string(type);
  return text;
}

void add_to(OpTotal& total, double microseconds, const Types& outputs, std::size_t in_use) {
  ++total.calls;
  total.seconds += microseconds * 1e-6;
  for (const Type& type : outputs) total.bytes += byte_size(type.dtype, type.shape);
  total.peak = std::max(total.peak, in_use);
}

}  // namespace

void Recorder::record(const Instruction& kernel, std::span<const Tensor> outputs,
                      const std::function<void()>& compute) {
  Accelerator* gpu = kernel.accelerator;
  Call call{&kernel, std::this_thread::get_id(), Clock::now()};
  if (gpu != nullptr) call.started = gpu->stamp();
  compute();
  if (gpu != nullptr) call.ended = gpu->stamp();
  call.end = Clock::now();
  call.in_use = kernel.device->memory().in_use;
  const std::scoped_lock lock(mutex_);
  try {
    for (const Tensor& output : outputs) call.outputs.push_back({output.dtype(), output.shape()});
    calls_.push_back(std::move(call));
  } catch (const std::bad_alloc&) {
    is_whole_ = false;
  }
}

void Recorder::finish() noexcept {
  try {
    add_to_trace();
  } catch (...) {
    is_whole_ = false;
  }
  if (!is_whole_) warn("a run could not be traced whole");
}

void Recorder::add_to_trace() {
  std::map<const Device*, std::string> names;
  devices_.for_each([&](const std::string& name, const Device& device) { names[&device] = name; });
  // A GPU is idle when a run begins, so its first kernel ties its clock to the host's.
  std::map<const Device*, const Call*> first_calls;
  TraceState& trace = *trace_.state_;
  const std::scoped_lock lock(trace.mutex);
  for (const Call& call : calls_) {
    const Node& node = *call.kernel->node;
    const std::string& device = names[call.kernel->device];
    const auto add_span = [&](const TraceState::Track& track, Microseconds start, double duration) {
      if (trace.kernels >= trace.max_kernels) return;
      trace.spans.push_back({trace.intern(node.primitive->name), trace.intern(describe(node)),
                             trace.intern(list_of(call.outputs)), trace.intern(device),
                             trace.track(track), start.count(), duration, call.in_use});
    };
    const int thread = trace.threads.emplace(call.thread, trace.threads.size()).first->second;
    double duration = Microseconds(call.end - call.start).count();
    add_span({"host", message("thread {}", thread)}, call.start - trace.origin, duration);
    if (call.started != nullptr) {
      const Call& first = *first_calls.emplace(call.kernel->device, &call).first->second;
      duration = call.ended->microseconds_since(*call.started);
      add_span({device, message("stream {}", call.started->stream())},
               first.start - trace.origin +
                   Microseconds(call.started->microseconds_since(*first.started)),
               duration);
    }
    ++trace.kernels;
    add_to(trace.totals[node.primitive->name], duration, call.outputs, call.in_use);
  }
}

}  // namespace internal

using namespace internal;

Trace::Trace(std::size_t max_kernels) : state_(std::make_shared<TraceState>()) {
  state_->max_kernels = max_kernels;
}

void Trace::write(const std::string& path) const {
  const std::scoped_lock lock(state_->mutex);
  std::ofstream file(path);
  const char* separator = "\n";
  const auto put = [&](const nlohmann::json& event) {
    file << std::exchange(separator, ",\n")
         << event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  };
  const auto name = [&](const char* kind, int process, int track, const std::string& text) {
    put({{"ph", "M"},
         {"name", kind},
         {"pid", process},
         {"tid", track},
         {"args", {{"name", text}}}});
  };
  file << R"({"displayTimeUnit": "ms", "traceEvents": [)";
  std::map<std::string, int> processes;
  std::vector<int> process_of(state_->tracks.size());
  for (const auto& [names, track] : state_->tracks) {
    const auto [entry, is_new] = processes.emplace(names.first, processes.size() + 1);
    process_of[track] = entry->second;
    if (is_new) name("process_name", entry->second, track + 1, names.first);
    name("thread_name", entry->second, track + 1, names.second);
  }
  for (const TraceState::Span& span : state_->spans) {
    const int process = process_of[span.track];
    put({{"ph", "X"},
         {"name", *span.op},
         {"pid", process},
         {"tid", span.track + 1},
         {"ts", span.start},
         {"dur", span.duration},
         {"args", {{"node", *span.node}, {"device", *span.device}, {"outputs", *span.outputs}}}});
    if (process != processes["host"]) continue;
    put({{"ph", "C"},
         {"name", *span.device},
         {"pid", process},
         {"ts", span.start + span.duration},
         {"args", {{"bytes", span.in_use}}}});
  }
  file << "\n]}\n";
  file.close();
  require(!file.fail(), "cannot write the trace to {}: {}", path,
          std::generic_category().message(errno));
}

std::vector<OpTotal> Trace::totals() const {
  const std::scoped_lock lock(state_->mutex);
  std::vector<OpTotal> all;
  for (const auto& [op, total] : state_->totals) all.emplace_back(total).op = op;
  std::ranges::stable_sort(all, std::greater(), &OpTotal::seconds);
  return all;
}

std::string Trace::summary() const {
  constexpr double kMiB = 1 << 20;
  const std::vector<OpTotal> all = totals();
  double seconds = 0;
  for (const OpTotal& total : all) seconds += total.seconds;
  std::string text = fmt::format("{:<26}{:>10}{:>12}{:>8}{:>14}{:>12}\n", "op", "calls", "ms",
                                 "share", "output MiB", "peak MiB");
  for (const OpTotal& total : all) {
    text += fmt::format(
        "{:<26}{:>10}{:>12.3f}{:>7.1f}%{:>14.2f}{:>12.2f}\n", escaped(total.op), total.calls,
        total.seconds * 1e3, seconds > 0 ? 100 * total.seconds / seconds : 0,
        static_cast<double>(total.bytes) / kMiB, static_cast<double>(total.peak) / kMiB);
  }
  return text;
}

}  // namespace freshet
