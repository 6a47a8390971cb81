// What the programs print and write.
#include "examples/support/report.h"

#include <fmt/format.h>
#include <freshet/mirrored.h>

#include <cstdio>
#include <fstream>

namespace examples {

void write_file(const std::string& path, const std::string& contents) {
  std::ofstream file(path, std::ios::binary);
  if (!(file << contents << std::flush))
    throw freshet::Error(
        fmt::format("cannot write \"{}\": {}", path, std::generic_category().message(errno)));
}

void report(const std::string& line) { show(line + "\n"); }

void show(const std::string& text) {
  if (freshet::process_rank() > 0) return;
  std::string shown;
  for (std::string_view rest = text; !rest.empty();) {
    const std::size_t end = std::min(rest.find_first_of("\n\t"), rest.size());
    shown += freshet::escaped(rest.substr(0, end)).append(rest.substr(end, 1));
    rest.remove_prefix(std::min(end + 1, rest.size()));
  }
  fmt::print("{}", shown);
  std::fflush(stdout);
}

std::string describe(const freshet::Session& session) {
  const int replicas = session.replicas() * freshet::process_count();
  return fmt::format("{}, {} threads",
                     replicas == 1
                         ? session.device()
                         : fmt::format("{} replicas from {} on", replicas, session.device()),
                     session.threads());
}

void report_traffic(freshet::Session& session, const freshet::Model& model,
                    const freshet::data::Dataset& batches) {
  if (session.replicas() * freshet::process_count() == 1) return;
  freshet::data::Element batch = batches.iterate()().value();
  freshet::Values inputs = model.inputs;
  if (model.training.defined()) {
    inputs.push_back(model.training);
    batch.emplace_back(true);
  }
  freshet::Ops targets;
  for (const freshet::Metric& metric : model.metrics) targets.push_back(metric.update);
  targets.push_back(model.train);
  const freshet::Traffic traffic = session.prepare({model.loss}, inputs, targets).traffic(batch);
  report(fmt::format("a step has {} collectives of {:.2f} MiB in all, and {} gathers",
                     traffic.collectives, static_cast<double>(traffic.bytes) / (1 << 20),
                     traffic.gathers.size()));
}

}  // namespace examples
