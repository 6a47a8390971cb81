// The attribute of the gated activations.
#pragma once

#include <cstdint>
#include <string_view>

namespace freshet::internal {

enum class Gate : std::uint8_t { sigmoid, normal, cubic };
constexpr std::string_view names_of(Gate /*any*/) { return "sigmoid normal cubic"; }

}  // namespace freshet::internal
