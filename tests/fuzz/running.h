// What the fuzzers of graphs do with one that has loaded.
#pragma once

#include <freshet/freshet.h>

/// If its values are small, plans and runs it briefly, on one device or mirrored, and then its
/// gradients. Errors are fine. `variant` picks the feeds and the session's options.
void exercise(freshet::Graph& graph, const freshet::Interface& interface, std::size_t variant);
