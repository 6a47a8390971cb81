// Names of scopes and devices.
#pragma once

#include <string>
#include <string_view>

namespace freshet::internal {

struct GraphState;

/// "scope/name".
std::string join_names(std::string_view scope, std::string_view name);
/// Whether `name` is `prefix` or lies under it: "net/w" is under "net", and "net2/w" is not.
bool under_scope(std::string_view name, std::string_view prefix);
/// `under_scope`, where a `*` that ends the pattern stands for any rest.
bool matches_scope(std::string_view name, std::string_view pattern);
bool is_frozen(const GraphState& graph, std::string_view name);
/// Errors for a name that matches nothing: one that `what` was asked for, and any that was frozen.
void require_scope(const GraphState& graph, std::string_view prefix, std::string_view what);
void require_frozen_scopes(const GraphState& graph);
/// "cpu:0" for "cpu" or "cpu:0"; an error for what is not a device's name.
std::string canonical_device(std::string_view name);

/// The variables whose names are most like `name`, as a phrase for an error.
std::string near_names(const GraphState& graph, std::string_view name);

}  // namespace freshet::internal
