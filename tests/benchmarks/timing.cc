// Timing a step.
#include "tests/benchmarks/timing.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <sstream>

std::string setting(const char* name, const char* otherwise) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets it
  return text != nullptr ? text : otherwise;
}

fr::SessionOptions session_options() {
  fr::SessionOptions options{.threads = std::stoi(setting("FRESHET_THREADS", "0"))};
  std::vector<std::string> devices;
  std::istringstream names(setting("FRESHET_DEVICE", ""));
  for (std::string name; std::getline(names, name, ',');) devices.push_back(options.device = name);
  if (setting("FRESHET_PASSES", "") == "none") options.passes = fr::Passes::none();
  if (devices.size() > 1) options.strategy = fr::mirrored(devices);
  return options;
}

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void trace_if_asked(const std::function<void(const fr::RunOptions&)>& run) {
  const std::string path = setting("FRESHET_TRACE", "");
  if (path.empty()) return;
  const fr::Trace trace;
  run({.trace = trace});
  trace.write(path);
  std::cerr << trace.summary();
}

void time_step(benchmark::State& state, fr::Session& session, const fr::Step& step,
               const std::vector<fr::Tensor>& feeds) {
  state.counters["planning_s"] = seconds_of([&] { step.traffic(feeds); });
  step(feeds);  // initializes, and fills the memory pool
  step(feeds);
  const fr::StagedStep staged = step.stage(feeds);  // the peers' batches are on the device too
  for (int i = 0; i < 3 && session.device().starts_with("gpu"); ++i)
    staged();  // until it is replayed
  const std::size_t allocations = session.memory().system_allocations;
  std::vector<double> times;
  const auto run = [&] {
    times.push_back(seconds_of([&] { benchmark::DoNotOptimize(staged()[0].item<float>()); }));
  };
  while (state.KeepRunning()) run();
  while (times.size() < 3) run();
  state.counters["median_ms"] = 1e3 * median(times);
  state.counters["allocations"] =
      static_cast<double>(session.memory().system_allocations - allocations);
  trace_if_asked([&](const fr::RunOptions& options) { staged(options); });

  state.counters["peak_tensor_mb"] = static_cast<double>(session.memory().peak) / (1 << 20);
  if (session.replicas() == 1) return;
  const fr::Traffic traffic = step.traffic(feeds);
  state.counters["collectives"] = traffic.collectives;
  state.counters["collective_mb"] = static_cast<double>(traffic.bytes) / (1 << 20);
  state.counters["gathers"] = static_cast<double>(traffic.gathers.size());
}

fr::Value random_classes(fr::Graph& g, const fr::Shape& shape, std::int64_t classes) {
  return fr::cast(fr::random_uniform(g, shape, fr::f64) * classes, fr::i32);
}

void in_real_time(benchmark::internal::Benchmark* entry) {
  entry->UseRealTime()->Unit(benchmark::kMillisecond);
}
