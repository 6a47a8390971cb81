// The table of a model's variables.
#include <fmt/format.h>
#include <freshet/inspect.h>

#include <algorithm>
#include <map>
#include <vector>

#include "core/tensor/storage.h"

namespace freshet {
namespace {

struct Row {
  std::string scope;
  std::string variables{};
  std::int64_t trainable = 0;
  std::int64_t others = 0;
};

}  // namespace

std::string summary(const Graph& graph, std::string_view scope_prefix) {
  std::vector<Row> rows;
  std::map<std::string, std::size_t> by_scope;
  Row total{"total"};
  std::size_t bytes = 0;
  for (const Variable& variable : graph.variables(scope_prefix)) {
    const std::string name = escaped(variable.name());
    const std::size_t leaf = name.rfind('/') + 1;  // 0 if it has no scope
    const std::string scope = name.substr(0, std::max<std::size_t>(leaf, 1) - 1);
    const auto [entry, is_new] = by_scope.emplace(scope, rows.size());
    Row& row = is_new ? rows.emplace_back(Row{scope}) : rows[entry->second];
    row.variables +=
        fmt::format("{}{} {}", is_new ? "" : ", ", name.substr(leaf), to_string(variable.shape()));
    for (Row* each : {&row, &total})
      (variable.trainable() ? each->trainable : each->others) += variable.shape().elements();
    bytes += internal::byte_size(variable.dtype(), variable.shape());
  }
  total.variables = fmt::format("{:.2f} MiB", static_cast<double>(bytes) / (1 << 20));
  rows.push_back(total);
  std::size_t width = 0;
  for (const Row& row : rows) width = std::max(width, row.scope.size());
  const auto line = [&](const auto& scope, const auto& trainable, const auto& others,
                        const auto& variables) {
    return fmt::format("{:<{}}  {:>11}  {:>11}  {}\n", scope, width, trainable, others, variables);
  };
  std::string text = line("scope", "trainable", "other", "variables");
  for (const Row& row : rows) text += line(row.scope, row.trainable, row.others, row.variables);
  return text;
}

}  // namespace freshet
