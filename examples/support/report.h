// What the programs print and write.
#pragma once

#include <freshet/trainer.h>

namespace examples {

/// Replaces a file; an error if it cannot.
void write_file(const std::string& path, const std::string& contents);

/// Prints at once, with control characters escaped, in the first process only.
void show(const std::string& text);
/// The same for a line.
void report(const std::string& line);
/// "2 replicas from gpu:0 on, 8 threads".
std::string describe(const freshet::Session& session);

/// With several replicas, reports what they send each other in a training step on that batch.
void report_traffic(freshet::Session& session, const freshet::Model& model,
                    const freshet::data::Dataset& batches);

}  // namespace examples
