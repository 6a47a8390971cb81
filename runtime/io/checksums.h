// The metadata that makes a safetensors file a checkpoint, as docs/formats.md describes it.
#pragma once

#include <freshet/checkpoint.h>

#include <charconv>

namespace freshet::internal {

constexpr std::string_view kOwnKeys = "freshet.";
constexpr const char* kFormat = "freshet.format";
constexpr const char* kVersion = "1";
constexpr const char* kSeed = "freshet.seed";
constexpr const char* kRandomSteps = "freshet.random_steps";
constexpr const char* kRuns = "freshet.runs";
constexpr const char* kHome = "freshet.home";
constexpr const char* kHeaderChecksum = "freshet.crc32";
/// In a saved graph: the key of its version, the tensor with its text, and how constants' names
/// start.
constexpr const char* kGraph = "freshet.graph";

template <class T>
std::optional<T> integer_in(std::string_view text) {
  T number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number)
                                                                  : std::nullopt;
}

/// Adds those of its tensors and of its header, which must be complete otherwise.
void add_checksums(TensorFile& file);
/// If `file` is a checkpoint, verifies it, within `reading`. It gives whether it is one.
bool verify_checkpoint(const std::string& path, const TensorFile& file);

}  // namespace freshet::internal
