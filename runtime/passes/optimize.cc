// The order of the passes.
#include "runtime/passes/editor.h"

namespace freshet::internal {

Optimized optimize(const GraphState& graph, const PlanRequest& request,
                   const std::vector<Shape>& feed_shapes, const PassOptions& options) {
  Editor editor(options);
  const ContextGuard restore(editor.graph());
  specialize(editor, graph, request, feed_shapes);
  const Passes& passes = options.passes;
  const bool has_frames = editor.graph().frames.size() > 1;
  const std::array<std::pair<bool, void (*)(Editor&)>, 8> order{
      {{passes.batch_products && has_frames, batch_products},
       {passes.small_tables, small_tables},
       {passes.winograd, choose_winograd},
       {passes.split_rows && has_frames && options.threads > 1, split_rows},
       {passes.hoist && has_frames, pack_weights},
       {passes.scalar_loops && has_frames, compile_scalar_loops},
       {passes.rematerialize, rematerialize},
       {passes.fuse, fuse}}};
  editor.tidy();
  for (const auto& [is_on, pass] : order) {
    if (!is_on) continue;
    pass(editor);
    editor.tidy();
  }
  return std::move(editor.result);
}

}  // namespace freshet::internal
