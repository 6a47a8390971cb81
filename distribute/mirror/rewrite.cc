// Builds the graph that has every replica's nodes.
#include "distribute/mirror/rewrite.h"

#include <freshet/array.h>
#include <freshet/math.h>

#include <algorithm>

#include "core/build/builder.h"
#include "core/build/frames.h"
#include "core/tensor/elements.h"
#include "core/tensor/storage.h"

namespace freshet::internal {
namespace {

/// Makes each of `ordered` wait for the one before it, and gives what the next must wait for.
Node* chain(const Frame& frame, const std::set<Node*>& ordered, Node* before) {
  for (Node* node : frame.nodes) {
    if (ordered.contains(node)) {
      if (before != nullptr) node->controls.push_back(before);
      before = node;
    } else if (is_construct(*node)) {
      bool has_any = false;
      for (Frame* inner : node->get<Construct>().frames) {
        if (chain(*inner, ordered, before) == before) continue;
        has_any = true;
        inner->parallel_iterations = 1;
      }
      if (has_any) before = node;
    }
  }
  return before;
}

class Rewriter {
 public:
  Rewriter(const GraphState& graph, const Analysis& analysis, const RewriteOptions& options)
      : analysis_(analysis),
        replicas_(options.replicas),
        initializes_(options.initializes),
        buckets_(make_buckets(analysis, options.bucket_bytes)),
        exchange_(*out_, options.replicas, options.transports, options.devices),
        copies_(graph.nodes.size()),
        root_(graph.frames.front()) {
    out_->variables.resize(graph.variables.size() * replicas_.count());
    frames_[&root_] = out_->root();
  }

  Replicated run(const PlanRequest& request) {
    const ContextGuard restore(*out_);
    Replicated result;
    result.graph = out_;
    std::vector<Sharding> shardings;
    for (Node* input : request.inputs) {
      shardings.push_back(analysis_.sharding({input}));
      copy(*input, [&](int) { return Ports(); }, !shardings.back().is_split());
      for (Node* each : std::span(copies_[input->id])
                            .first(shardings.back().is_split() ? replicas_.count() : 1)) {
        result.request.inputs.push_back(each);
        result.feed_shapes.push_back(each->types.front().shape);
      }
    }
    result.share_out = [replicas = replicas_, shardings](const std::vector<Tensor>& feeds) {
      std::vector<Tensor> parts;
      for (std::size_t i = 0; i < feeds.size(); ++i) {
        for (int replica = 0; replica < (shardings[i].is_split() ? replicas.count() : 1); ++replica)
          parts.push_back(replicas.local_tensor(replica, feeds[i], shardings[i]));
      }
      return parts;
    };
    add_nodes(root_, 0, root_.nodes.size());
    for (const Port fetch : request.fetches) {
      const Ports all = as(fetch, initializes_ ? analysis_.sharding(fetch) : Sharding());
      result.request.fetches.insert(result.request.fetches.end(), all.begin(),
                                    initializes_ ? all.end() : all.begin() + 1);
    }
    chain(*out_->root(), exchange_.ordered(), nullptr);
    // All of it runs, even what only one replica or process would need: the same errors, the same
    // random steps, and the same collectives everywhere.
    result.request.targets = std::move(targets_);
    std::ranges::copy(exchange_.ordered(), std::back_inserter(result.request.targets));
    result.traffic = exchange_.traffic();
    result.traffic.gathers = analysis_.gathers;
    return result;
  }

 private:
  /// What is built next is described as `node` is.
  void stand_in_for(const Node& node) {
    out_->context.scope = node.scope;
    out_->context.device = out_->intern(replicas_.devices.front());
    current_line() = node.source;
  }

  Values values(Port port) const {
    Values each;
    for (Node* copy : copies_[port.node->id]) each.push_back(value_of(*out_, {copy, port.index}));
    return each;
  }

  Values cast_each(const Values& values, DType dtype) {
    if (values[0].dtype() == dtype) return values;
    return exchange_.on_each([&](int replica) { return cast(values[replica], dtype); });
  }
  Values widened(const Values& values) {
    return is_half(values[0].dtype()) ? cast_each(values, f32) : values;
  }

  /// Conversions are made where the value is, so a loop that uses it does not repeat them.
  Values converted(Port port, const Sharding& wanted) {
    const Sharding have = is_shape(analysis_.type(port)) ? Sharding() : analysis_.sharding(port);
    if (have == wanted || (is_shape(analysis_.type(port)) && analysis_.type(port).list_depth > 0))
      return values(port);
    std::vector<std::pair<Sharding, Values>>& known = conversions_[port];
    const auto found = std::ranges::find(known, wanted, &std::pair<Sharding, Values>::first);
    if (found != known.end()) return found->second;
    const ContextGuard beside(*out_, frames_.at(port.node->frame));
    stand_in_for(*port.node);
    Values result;
    if (wanted == Sharding()) {
      require(have.is_split(), "{}: mirroring did not plan to add it up", describe(*port.node));
      result = exchange_.gather(values(port), analysis_.type(port), have);
    } else {
      const Values whole = converted(port, {});
      result =
          wanted.is_split() ? exchange_.split(whole, wanted) : exchange_.as_partial(widened(whole));
    }
    return known.emplace_back(wanted, result).second;
  }

  Ports as(Port port, const Sharding& wanted) { return ports_in(*out_, converted(port, wanted)); }
  /// For a node that hands its input on: a shape stays whole, whatever it suggests.
  Ports like(Port port, const Node& node) {
    return as(port, is_shape(analysis_.type(port))
                        ? Sharding()
                        : analysis_.decisions[node.id].chosen.outputs[0]);
  }

  void add_up_after(const Frame& frame, std::ptrdiff_t position) {
    const auto found = buckets_.find({&frame, position});
    if (found == buckets_.end()) return;
    for (const Ports& bucket : found->second) {
      stand_in_for(*bucket.back().node);
      std::vector<Values> sums;
      for (const Port port : bucket) sums.push_back(values(port));
      sums = exchange_.add_up(sums);
      for (std::size_t i = 0; i < bucket.size(); ++i)
        conversions_[bucket[i]].emplace_back(Sharding(),
                                             cast_each(sums[i], analysis_.type(bucket[i]).dtype));
    }
  }

  void add_controls(const Node& node, Node& copy, int replica, bool shared) const {
    const auto wait_for = [&](const Node* control) {
      if (control == nullptr || !analysis_.needed[control->id]) return;
      const std::vector<Node*>& all = copies_[control->id];
      if (all.empty()) return;
      copy.controls.insert(copy.controls.end(), all.begin() + replica,
                           shared ? all.end() : all.begin() + replica + 1);
    };
    wait_for(node.after);
    std::ranges::for_each(node.controls, wait_for);
    if (node.role != Role::identity) return;
    for (const Port other : std::span(node.inputs).subspan(1)) wait_for(other.node);
  }

  /// A copy for each replica, or one that they share.
  const std::vector<Node*>& copy(const Node& node, const std::function<Ports(int)>& inputs,
                                 bool shared = false) {
    const Decision& decision = analysis_.decisions[node.id];
    std::vector<Node*>& copies = copies_[node.id];
    shared = shared || (!decision.types.empty() && std::ranges::all_of(decision.types, is_shape));
    for (int replica = 0; replica < (shared ? 1 : replicas_.count()); ++replica) {
      Node& made = *copies.emplace_back(copy_node(*out_, node, inputs(replica)));
      made.device = out_->intern(replicas_.devices[replica]);
      made.types = decision.types;
      for (std::size_t i = 0; i < made.types.size() && !shared; ++i) {
        Type& type = made.types[i];
        type.shape = replicas_.local_shape(replica, type.shape, decision.chosen.outputs[i]);
        if (is_widened(type, decision.chosen.outputs[i])) type.dtype = f32;
      }
      add_controls(node, made, replica, shared);
      if (node.role != Role::input) targets_.push_back(&made);
    }
    copies.resize(replicas_.count(), copies.front());
    return copies;
  }

  void add_nodes(const Frame& frame, std::size_t first, std::size_t last) {
    for (std::size_t i = first; i < last; ++i) {
      if (analysis_.needed[frame.nodes[i]->id]) add(*frame.nodes[i]);
      add_up_after(frame, static_cast<std::ptrdiff_t>(i));
    }
  }

  void add(const Node& node) {
    const auto variable = [&](std::size_t input, int replica) {
      return Port{copies_[node.inputs[input].node->id][replica]};
    };
    switch (node.role) {
      case Role::kernel:
        return add_kernel(node);
      case Role::variable:
        return add_variable(node);
      case Role::loop:
        return add_loop(node);
      case Role::branch:
        return add_branch(node);
      case Role::read:
        copy(node, [&](int replica) { return Ports{variable(0, replica)}; });
        return;
      case Role::assign:
        copy(node, [&, value = assigned(node)](int replica) {
          return Ports{value[replica], variable(1, replica)};
        });
        return;
      case Role::identity:
      case Role::stop:
      case Role::item:
        copy(node,
             [value = like(node.inputs[0], node)](int replica) { return Ports{value[replica]}; });
        return;
      case Role::constant:
      case Role::random_key:
      case Role::group:
        copy(node, [](int) { return Ports(); }, node.role != Role::group);
        return;
      default:
        return;  // inputs come first, and the others with their frame
    }
  }

  /// A value that may not fit a split variable is checked here, and only if this runs.
  Ports assigned(const Node& node) {
    const Port value = node.inputs[0];
    const Sharding& sharding = analysis_.decisions[node.id].chosen.outputs[0];
    const Shape& wanted = node.types[0].shape;
    if (!sharding.is_split() || analysis_.type(value).shape == wanted) return like(value, node);
    const Ports whole = as(value, {});
    stand_in_for(node);
    const Values checked = exchange_.on_each([&](int replica) {
      const Value unchecked =
          value_of(*out_, {add_node(*out_, Role::identity, {whole[replica]}, {value.type()})});
      // Only the right shape passes both.
      return reshape(broadcast_to(reshape(unchecked, wanted), dims(unchecked)), wanted);
    });
    return ports_in(*out_, exchange_.split(checked, sharding));
  }

  void add_variable(const Node& node) {
    const auto& info = node.get<VariableInfo>();
    const bool has_initial = initializes_ && analysis_.needed[info.initial.node->id];
    const Ports initial = has_initial ? like(info.initial, node) : Ports(replicas_.count());
    const std::vector<Node*>& copies = copy(node, [](int) { return Ports(); });
    for (int replica = 0; replica < replicas_.count(); ++replica) {
      const int index = (info.index * replicas_.count()) + replica;
      copies[replica]->attributes = VariableInfo{info.name, index, info.options, initial[replica]};
      out_->variables[index] = copies[replica];
      if (has_initial) targets_.push_back(initial[replica].node);
    }
  }

  void add_kernel(const Node& node) {
    const auto& [types, chosen] = analysis_.decisions[node.id];
    std::vector<Ports> inputs;
    const bool widens = has_widened(types, chosen.outputs);
    stand_in_for(node);
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Values each = converted(node.inputs[i], chosen.inputs[i]);
      inputs.push_back(ports_in(*out_, widens ? widened(each) : each));
    }
    const auto inputs_of = [&](int replica) {
      Ports ports;
      for (const Ports& each : inputs) ports.push_back(each[replica]);
      return ports;
    };
    // An effect happens once in a process, as it would on one device.
    const std::vector<Node*>& copies = copy(node, inputs_of, node.primitive->traits.stateful);
    const auto split = std::ranges::find_if(chosen.inputs, &Sharding::is_split);
    const std::int64_t batch =
        split != chosen.inputs.end() ? split->batch : chosen.outputs[0].batch;
    const bool is_whole = std::ranges::count(chosen.outputs, Sharding()) > 0;
    for (int replica = 0; replica < replicas_.count(); ++replica) {
      if (chosen.attributes)
        copies[replica]->attributes = chosen.attributes(replicas_.shard(replica, batch));
      copies[replica]->marks.repeats_bits = is_whole && replicas_.total > 1;
      copies[replica]->marks.has_narrow_inputs = widens;
    }
    if (node.primitive->traits.reads_no_data && is_shape(types[0]) && chosen.inputs[0].is_split()) {
      const Sharding& sharding = chosen.inputs[0];  // it is the shape of the first replica's part
      stand_in_for(node);
      copies_[node.id].assign(
          replicas_.count(),
          port_of(exchange_.resized(value_of(*out_, {copies[0]}), sharding.axis, sharding.size()))
              .node);
    }
  }

  Frame* open(const Frame& frame) {
    Frame* made = frames_[&frame] = new_frame(*out_, frame.kind);
    made->parallel_iterations = frame.parallel_iterations;
    made->always_taken = frame.always_taken;
    return made;
  }

  /// For each exit of `frame`, the values that it takes out from that side.
  using Exits = std::map<int, std::vector<Ports>>;

  void take_out(const std::vector<Node*>& exits, std::size_t input, Exits& taken) {
    for (const Node* exit : exits) {
      if (input < exit->inputs.size()) taken[exit->id].push_back(like(exit->inputs[input], *exit));
    }
  }

  void close(const Node& node, Port condition, const Exits& taken) {
    Construct construct;
    for (const Frame* frame : node.get<Construct>().frames)
      construct.frames.push_back(frames_.at(frame));
    stand_in_for(node);
    Node* owner = node.role == Role::loop
                      ? finish_loop(*out_, construct.frames[0], condition)
                      : finish_branch(*out_, construct.frames[0], construct.frames[1], condition);
    add_controls(node, *owner, 0, true);
    copies_[node.id].assign(replicas_.count(), owner);
    targets_.push_back(owner);
    for (const Frame* frame : node.get<Construct>().frames) {
      for (const Node* exit : frame->exits) {
        if (!analysis_.needed[exit->id]) continue;
        const auto inputs = [&](int replica) {
          Ports ports{{owner}};
          for (const Ports& side : taken.at(exit->id)) ports.push_back(side[replica]);
          return ports;
        };
        add_exit(*exit, copy(*exit, inputs), frames_.at(frame));
      }
    }
  }

  static void add_exit(const Node& exit, const std::vector<Node*>& copies, Frame* frame) {
    for (Node* made : copies) {
      if (exit.role == Role::collect)
        made->attributes = Collect{frame, exit.get<Collect>().reversed};
      if (frame->exits.empty() || frame->exits.back() != made) frame->exits.push_back(made);
    }
  }

  void add_loop(const Node& node) {
    const Frame& frame = *node.get<Construct>().frames.front();
    const std::vector<Node*> variables = analysis_.select(frame.nodes, Role::carried);
    Port condition;
    Exits taken;
    {
      const ContextGuard inside(*out_, open(frame));
      for (const Node* variable : variables)
        copy(*variable, [initial = like(variable->inputs[0], *variable)](int replica) {
          return Ports{initial[replica]};
        });
      add_up_after(frame, -1);
      add_nodes(frame, 0, frame.body_start);
      condition = as(node.inputs[0], {})[0];
      out_->context.frame->body_start = out_->context.frame->nodes.size();
      add_nodes(frame, frame.body_start, frame.nodes.size());
      for (const Node* variable : variables) {
        const Ports next = like(variable->inputs[1], *variable);
        for (int replica = 0; replica < replicas_.count(); ++replica) {
          Ports& inputs = copies_[variable->id][replica]->inputs;
          if (inputs.size() == 1) inputs.push_back(next[replica]);
        }
      }
      take_out(analysis_.select(frame.exits, Role::last), 1, taken);
      take_out(analysis_.select(frame.exits, Role::collect), 1, taken);
    }
    close(node, condition, taken);
  }

  void add_branch(const Node& node) {
    const std::vector<Frame*>& frames = node.get<Construct>().frames;
    const Port condition = as(node.inputs[0], {})[0];
    Exits taken;
    for (std::size_t side = 0; side < frames.size(); ++side) {
      const ContextGuard inside(*out_, open(*frames[side]));
      add_nodes(*frames[side], 0, frames[side]->nodes.size());
      take_out(analysis_.select(frames[0]->exits, Role::merge), 1 + side, taken);
      take_out(analysis_.select(frames[side]->exits, Role::collect), 1, taken);
    }
    close(node, condition, taken);
  }

  const Analysis& analysis_;
  const Replicas& replicas_;
  bool initializes_;
  std::shared_ptr<GraphState> out_ = std::make_shared<GraphState>();
  Buckets buckets_;
  Exchange exchange_;
  std::vector<std::vector<Node*>> copies_;  // by node id, and then by replica
  const Frame& root_;
  std::map<const Frame*, Frame*> frames_;
  std::map<Port, std::vector<std::pair<Sharding, Values>>> conversions_;
  std::vector<Node*> targets_;
};

}  // namespace

Replicated rewrite(const GraphState& graph, const PlanRequest& request, const Analysis& analysis,
                   const RewriteOptions& options) {
  return Rewriter(graph, analysis, options).run(request);
}

}  // namespace freshet::internal
