// Runs graphs that a fuzzer made. These may well ask for any amount of memory, which is refused.
#include "tests/fuzz/running.h"

#include <cstdlib>

#include "core/build/builder.h"
#include "tests/fuzz/harness.h"

// NOLINTBEGIN(*-reserved-identifier,*-identifier-naming,*-no-malloc,*-owning-memory,misc-*)
extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=30";
}

// The sanitizer's own would end the process instead of throwing.
void* operator new(std::size_t bytes) {
  void* memory = std::malloc(bytes);
  return memory != nullptr ? memory : throw std::bad_alloc();
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
// NOLINTEND(*-reserved-identifier,*-identifier-naming,*-no-malloc,*-owning-memory,misc-*)

namespace {

bool is_small(const fr::Graph& graph) {
  for (const fr::internal::Node& node : fr::internal::graph_of(graph).nodes) {
    for (const fr::Type& type : node.types) {
      std::int64_t elements = 1;
      for (const std::int64_t size : type.shape) elements *= std::max<std::int64_t>(size, 1);
      if (elements > 2048) return false;
    }
  }
  return true;
}

fr::Feeds feeds_for(const fr::Interface& interface, std::size_t variant) {
  fr::Feeds feeds;
  for (const auto& [name, input] : interface.inputs) {
    fr::Shape shape;
    for (const std::int64_t size : input.shape())
      shape.push_back(size >= 0 ? size : std::array{2, 3, 2, 1, 0}.at(variant % 5));
    std::vector<double> values(shape.elements());
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<double>((i + variant) % 2);
    feeds.push_back({input, fr::Tensor(values, shape).to(input.dtype())});
  }
  return feeds;
}

void attempt(const std::function<void()>& action) try { action(); } catch (const fr::Error& error) {
  check(*error.what() != '\0', "an error says something");
}

}  // namespace

void exercise(fr::Graph& graph, const fr::Interface& interface, std::size_t variant) {
  if (!is_small(graph)) return;
  fr::SessionOptions options{.threads = 1, .decompose = variant % 11 == 0};
  if (variant % 3 == 0) options.strategy = fr::mirrored({"cpu:0", "cpu:1"});
  if (variant % 7 < 2) options.passes = fr::Passes::none();
  if (variant % 13 < 3)
    std::tie(options.threads, options.task_grain) = std::pair(2, std::chrono::nanoseconds());
  fr::Session session(graph, options);
  const auto run = [&](const fr::Values& fetches, const fr::Ops& targets) {
    for (const fr::Tensor& result : session.run(fetches, feeds_for(interface, variant), targets,
                                                {.timeout = std::chrono::milliseconds(200)}))
      check(same(result, result), "a result can be read");
  };
  attempt([&] { run(interface.outputs.items(), interface.targets.items()); });
  if (interface.outputs.empty() || variant % 4 != 0) return;
  attempt([&] {
    fr::Sources sources(graph.trainable_variables());
    for (const fr::Value& input : interface.inputs.items()) {
      if (fr::is_float(input.dtype())) sources.emplace_back(input);
    }
    run(fr::gradients(interface.outputs.back().second, sources), graph.updates());
  });
}
