// What the benchmark workloads share.
#pragma once

#include <benchmark/benchmark.h>
#include <freshet/freshet.h>

namespace fr = freshet;

/// An environment variable.
std::string setting(const char* name, const char* otherwise);
fr::SessionOptions session_options();
double seconds_of(const std::function<void()>& work);
double median(std::vector<double> values);
/// If FRESHET_TRACE names a file, traces one run into that, and prints the summary.
void trace_if_asked(const std::function<void(const fr::RunOptions&)>& run);
/// The step's first fetch is a scalar.
void time_step(benchmark::State& state, fr::Session& session, const fr::Step& step,
               const std::vector<fr::Tensor>& feeds);
fr::Value random_classes(fr::Graph& g, const fr::Shape& shape, std::int64_t classes);
void in_real_time(benchmark::internal::Benchmark* entry);
