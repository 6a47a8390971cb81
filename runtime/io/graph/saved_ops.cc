// The library's ops as files know them. A name that is here must stay.
#include "runtime/io/graph/saved_ops.h"

#include "autodiff/optimizers/sparse.h"
#include "autodiff/reverse/reverse.h"
#include "ops/defs/registry.h"
#include "runtime/io/graph/records.h"

namespace freshet::internal {
namespace {

constexpr std::pair<std::string_view, std::string_view> kOperands[] = {  // NOLINT(*-c-arrays)
#define FRESHET_OP(name, arity, ...) {#name, std::string_view("ttt", arity)},
#include "ops/defs/elementwise/elementwise_table.h"
#undef FRESHET_OP
    {"argmax", "t"},
    {"argsort", "t"},
    {"assert_that", "t"},
    {"attention", "ttttt"},
    {"attention_gradient", "tttttttt"},
    {"avg_pool", "ts"},
    {"avg_pool_gradient", "ts"},
    {"batch_norm", "ttt"},
    {"broadcast", "ts"},
    {"cast", "t"},
    {"centered_sums", "tttt"},
    {"concat", "tt*"},
    {"conv2d", "tt"},
    {"conv2d_filter_gradient", "tts"},
    {"conv2d_transpose", "tts?"},
    {"count", "s"},
    {"custom_gradient", "tt*"},
    {"gated", "t"},
    {"gather", "tt"},
    {"list_add", "ll"},
    {"list_zeros", "l"},
    {"make_shape", "ee*"},
    {"matmul", "tt"},
    {"max_pool", "tt"},
    {"max_pool_gradient", "tt"},
    {"pad", "t"},
    {"random", "ts"},
    {"range", "s"},
    {"recurrence", "tt?"},
    {"reduce", "t"},
    {"reshape", "ts"},
    {"row_norm", "ttt"},
    {"row_norm_gradient", "ttt"},
    {"scatter", "ttt"},
    {"shape check", "ts"},
    {"shape_of", "e"},
    {"shard_sums", "te"},
    {"sigmoid_cross_entropy", "tt"},
    {"slice", "t"},
    {"soft_cross_entropy", "tt"},
    {"softmax", "t"},
    {"softmax_cross_entropy", "tt"},
    {"split", "ts*"},
    {"stack", "ls"},
    {"sum_to", "ts"},
    {"total_of_squares", "tt*"},
    {"transpose", "t"},
    {"unsaved", "tt*"},
    {"unslice", "ts"},
    {"unstack", "ts"},
    {"write_rows", "ttt"}};

[[noreturn]] void refuse(const Attributes& attributes) {
  fail("it stands for \"{}\", which the graph's file could not hold",
       attributes.get<stored::Unsaved>().op);
}

}  // namespace

const Primitive& unsaved_record() {
  static const Primitive record{
      .name = "unsaved",
      .attributes = stored::Unsaved{},
      .infer =
          [](const Signature& s) {
            Types types;
            for (const auto& [dtype, shape] : s.get<stored::Unsaved>().types)
              types.push_back({dtype, shape});
            return types;
          },
      .gradient = [](const Backward& b) -> Values { refuse(b.attributes); },
      .cpu = [](const Signature& s) -> Kernel { refuse(s.attributes); },
      .traits = {.makes_outputs = true, .stateful = true}};
  return record;
}

const SavedOp* find_saved_op(std::string_view name) {
  static const std::map<std::string_view, SavedOp> all = [] {
    Registry registry = library_ops();
    registry.add({&custom_gradient_record(), &unsaved_record(), &write_rows_record()});
    std::map<std::string_view, SavedOp> ops;
    for (const auto& [own, operands] : kOperands)
      ops[own] = {registry.by_name().at(std::string(own)), operands};
    return ops;
  }();
  const auto found = all.find(name);
  return found != all.end() ? &found->second : nullptr;
}

void require_operands(std::string_view op, std::string_view operands, const Types& types) {
  const bool repeats = operands.ends_with('*');
  const bool is_open = repeats || operands.ends_with('?');
  if (is_open) operands.remove_suffix(1);
  require(types.size() >= operands.size() - (is_open ? 1 : 0) &&
              (repeats || types.size() <= operands.size()),
          "{} cannot take {} inputs", op, types.size());
  for (std::size_t i = 0; i < types.size(); ++i) {
    const char wanted = operands[std::min(i, operands.size() - 1)];
    const bool is_shape = types[i].dtype == DType::none;
    require((types[i].list_depth > 0) == (wanted == 'l') &&
                (is_shape == (wanted == 's') || wanted == 'e'),
            "input {} of {} must be {}", i, op,
            wanted == 'l'   ? "a list of tensors"
            : wanted == 's' ? "a shape"
                            : "a tensor");
  }
}

}  // namespace freshet::internal
