// Random programs and their derivatives give the same bits once they are saved and loaded.
// FRESHET_SAVED_PROGRAMS sets how many are run, and FRESHET_FIRST_PROGRAM the first seed.
#include "tests/scenarios/random/built.h"
#include "tests/support.h"

namespace random_programs {
namespace {

/// Adds an output that depends on the gradients of the last one.
void add_derivative(fr::Graph& graph, fr::Interface& interface) {
  fr::Sources sources(graph.variables());
  sources.emplace_back(interface.inputs.at("x"));
  fr::Value total = graph.constant(0.0);
  for (const fr::Value& slope :
       fr::gradients(fr::sum(fr::sin(interface.outputs.back().second)), sources))
    total += fr::sum(fr::sin(slope + 1));
  interface.outputs.emplace_back(std::to_string(interface.outputs.size()), total);
}

/// The outputs and the variables after it, as bytes.
std::vector<std::string> step(fr::Session& session, const fr::Graph& graph,
                              const fr::Interface& interface, unsigned seed) {
  std::vector<fr::Tensor> results =
      session.run(interface.outputs.items(),
                  {{interface.inputs.at("x"), noise({kRows, kColumns}, fr::f64, seed)},
                   {interface.inputs.at("training"), seed % 2 == 0}},
                  interface.targets.items());
  for (const fr::Variable& variable : graph.variables()) results.push_back(session.get(variable));
  std::vector<std::string> bytes;
  for (const fr::Tensor& result : results)
    bytes.emplace_back(reinterpret_cast<const char*>(result.bytes().data()), result.bytes().size());
  return bytes;
}

/// None, one or both of the derivatives are built before saving, and the rest afterwards.
void check(unsigned seed, const std::string& path) {
  Built built(generate(seed), 8, false);
  fr::Interface interface{{{"x", built.x}, {"training", built.training}}};
  for (const fr::Value& fetch : built.fetches)
    interface.outputs.emplace(interface.outputs.begin(), std::to_string(interface.outputs.size()),
                              fetch);
  for (const fr::Op& target : built.targets)
    interface.targets.emplace_back(std::to_string(interface.targets.size()), target);
  for (unsigned order = 0; order < seed % 3; ++order) add_derivative(built.graph, interface);

  fr::SessionOptions options{
      .strategy = seed % 4 == 0 ? replicas(2) : fr::Strategy(), .threads = 1, .seed = seed + 1};
  fr::Session original(built.graph, options);
  for (int i = 0; i < kPlainVariables; ++i)
    original.set(built.variables[i], noise({kRows, kColumns}, fr::f64, seed + i));
  step(original, built.graph, interface, seed);
  fr::save_graph(original, path, interface);

  fr::Graph graph;
  fr::Interface loaded = fr::load_graph(graph, path);
  for (unsigned order = seed % 3; order < 2; ++order) {
    add_derivative(built.graph, interface);
    add_derivative(graph, loaded);
  }
  options.seed = 0;
  fr::Session resumed(graph, options);
  for (const unsigned next : {seed + 1, seed + 2})
    EXPECT_TRUE(step(resumed, graph, loaded, next) == step(original, built.graph, interface, next));
}

TEST(RandomPrograms, GiveTheSameBitsOnceSavedAndLoaded) {
  const TemporaryFolder folder;
  const unsigned first = setting("FRESHET_FIRST_PROGRAM", 0);
  for (unsigned seed = first; seed < first + setting("FRESHET_SAVED_PROGRAMS", 36); ++seed) {
    SCOPED_TRACE(testing::Message() << "FRESHET_FIRST_PROGRAM=" << seed);
    EXPECT_NO_THROW(check(seed, folder.path() + "/program.freshet"));
  }
}

}  // namespace
}  // namespace random_programs
