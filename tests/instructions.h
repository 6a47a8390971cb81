// Counting the instructions that some work takes, which no cache and no other process changes.
#pragma once

#include <functional>
#include <vector>

/// Runs `work` and counts it.
using Count = std::function<void(const std::function<void()>& work)>;

/// Runs the current test again under Valgrind, and gives what `body` counted there, in order. That
/// run gets nothing. So does a sanitized build, whose test is skipped.
std::vector<double> instructions_of(const std::function<void(const Count&)>& body);
