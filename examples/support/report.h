// What the trainers print.
#pragma once

#include <freshet/trainer.h>

namespace examples {

/// Prints a line, in the first process only.
void report(const std::string& line);
/// "2 replicas from gpu:0 on, 8 threads".
std::string describe(const freshet::Session& session);

/// With several replicas, reports what they send each other in a training step on that batch.
void report_traffic(freshet::Session& session, const freshet::Model& model,
                    const freshet::data::Dataset& batches);

}  // namespace examples
