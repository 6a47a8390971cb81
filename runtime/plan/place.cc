// Decides which device runs each node, and whose memory holds each value.
#include "runtime/plan/place.h"

#include <algorithm>

#include "core/tensor/message.h"

namespace freshet::internal {
namespace {

Device& device_asked_by(const Node& node, Devices& devices) {
  try {
    return devices.get(*node.device);
  } catch (const Error& error) {
    fail("{}: {}", describe(node), error.what());
  }
}

bool is_array(const Type& type) {
  return type.dtype != DType::none && (type.shape.rank() > 0 || type.list_depth > 0);
}
bool is_float_array(const Type& type) { return is_array(type) && is_float(type.dtype); }
bool is_counter(const Type& type) { return !is_array(type) && !is_float(type.dtype); }

/// The input that a node only passes on, or -1.
int passed_on(const Node& node) {
  switch (node.role) {
    case Role::read:
    case Role::identity:
    case Role::stop:
    case Role::item:
      return 0;
    case Role::assign:  // to where its variable is
    case Role::last:
    case Role::collect:
      return 1;
    default:
      return -1;
  }
}

/// Whether the node's value is made from that input's elements.
bool flows_from(const Node& node, std::size_t input) {
  if (node.inputs[input].type().dtype == DType::none) return false;
  if (node.role == Role::kernel) return !node.primitive->traits.reads_no_data;
  if (node.role == Role::merge) return input > 0;
  return node.role == Role::carried || std::cmp_equal(input, passed_on(node));
}

template <class Test>
bool involves(const Node& node, const Test& test) {
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (flows_from(node, i) && test(node.inputs[i].type())) return true;
  }
  return std::ranges::any_of(node.types, test);
}

bool gives_shapes(const Node& node) {
  return std::ranges::all_of(node.types,
                             [](const Type& type) { return type.dtype == DType::none; });
}

/// Whether the executor reads the node's inputs.
bool steers(const Node& node) {
  return node.role == Role::loop || node.role == Role::branch ||
         (node.role == Role::kernel && gives_shapes(node) && !node.primitive->traits.reads_no_data);
}

/// Whether a loop lies between the two, so that one copy to the host serves all its iterations.
bool enters_loop(const Node& from, const Node& to) {
  for (const Frame* frame = to.frame; frame->depth > from.frame->depth; frame = frame->parent) {
    if (frame->kind == Frame::Kind::loop) return true;
  }
  return false;
}

Accelerator* accelerator_asked_by(const Node& node, Devices& devices) {
  if (node.role == Role::variable)
    return memory_of_variable(node.types.front(), device_asked_by(node, devices));
  if (node.role != Role::kernel && node.role != Role::carried && node.role != Role::merge)
    return nullptr;
  Accelerator* asked = device_asked_by(node, devices).accelerator();
  return gives_shapes(node) || (node.role == Role::kernel && !node.primitive->cuda) ? nullptr
                                                                                    : asked;
}

}  // namespace

Accelerator* memory_of_variable(const Type& type, Device& device) {
  return is_counter(type) ? nullptr : device.accelerator();
}

Placement::Placement(const GraphState& graph, const std::vector<bool>& needed, Devices& devices)
    : devices_(devices) {
  for (const Node& node : graph.nodes) {
    if (!needed[node.id]) continue;
    nodes_.push_back(&node);
    if (Accelerator* asked = accelerator_asked_by(node, devices)) {
      asked_.resize(graph.nodes.size());
      asked_[node.id] = asked;
    }
  }
  if (asked_.empty()) return;
  users_.resize(asked_.size());
  for (const Node* node : nodes_) {
    for (std::size_t i = 0; i < node->inputs.size(); ++i) {
      if (flows_from(*node, i)) users_[node->inputs[i].node->id].push_back(node);
    }
  }
  place(find_steering());
  find_copies();
}

template <class Follows>
void Placement::spread(std::vector<bool>& reached, const Follows& follows) const {
  std::vector<const Node*> open;
  std::ranges::copy_if(nodes_, std::back_inserter(open),
                       [&](const Node* node) { return reached[node->id]; });
  while (!open.empty()) {
    const Node& node = *open.back();
    open.pop_back();
    for (const Node* user : users_[node.id]) {
      const bool can_be_on_gpu = asked_[user->id] != nullptr || passed_on(*user) >= 0;
      if (reached[user->id] || !can_be_on_gpu || !follows(node, *user)) continue;
      reached[user->id] = true;
      open.push_back(user);
    }
  }
}

/// The nodes that the host computes because the executor needs what comes of them.
std::vector<bool> Placement::find_steering() const {
  std::vector<bool> heavy(asked_.size());
  for (const Node* node : nodes_) {
    // A kernel that reads no data hands on a tensor that is on its GPU already.
    const bool is_there = node->role == Role::variable ||
                          (node->role == Role::kernel && node->primitive->traits.reads_no_data);
    heavy[node->id] = asked_[node->id] != nullptr && (is_there || involves(*node, is_float_array));
  }
  spread(heavy, [](const Node& from, const Node& to) {
    return !std::ranges::all_of(from.types, is_counter) || !enters_loop(from, to);
  });
  std::vector<bool> steering(asked_.size());
  std::vector<const Node*> open;
  std::ranges::copy_if(nodes_, std::back_inserter(open),
                       [](const Node* node) { return steers(*node); });
  while (!open.empty()) {
    const Node& node = *open.back();
    open.pop_back();
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Node& input = *node.inputs[i].node;
      if (steering[input.id] || heavy[input.id] || !(steers(node) || flows_from(node, i))) continue;
      steering[input.id] = true;
      open.push_back(&input);
    }
  }
  return steering;
}

void Placement::place(const std::vector<bool>& steering) {
  std::vector<bool> on_gpu(asked_.size());
  for (const Node* node : nodes_) {
    on_gpu[node->id] = asked_[node->id] != nullptr && !steering[node->id] &&
                       (node->role == Role::variable || involves(*node, is_array));
  }
  spread(on_gpu, [&](const Node&, const Node& to) { return !steering[to.id]; });
  memory_.resize(asked_.size());
  // After passes, a node may be older than its input.
  std::vector<bool> settled(asked_.size());
  for (const Node* node : nodes_) {
    const Node* source = node;
    while (!settled[source->id] && passed_on(*source) >= 0)
      source = source->inputs[passed_on(*source)].node;
    const bool holds = on_gpu[source->id] && !settled[source->id];
    memory_[node->id] = holds ? asked_[source->id] : memory_[source->id];
    settled[node->id] = true;
  }
}

void Placement::find_copies() {
  for (const bool in_place : {false, true}) {
    for (const Node* node : nodes_) {
      for (std::size_t i = 0; i < node->inputs.size(); ++i) {
        const Port input = node->inputs[i];
        Accelerator* memory = memory_for(*node, i);
        if (!in_place && memory != memory_of(*input.node)) copies_[input].elsewhere.insert(memory);
        if (!in_place || memory != memory_of(*input.node) || !copies_.contains(input)) continue;
        if (node->role != Role::kernel || flows_from(*node, i)) copies_[input].in_place = true;
      }
    }
  }
}

Device& Placement::device_of(const Node& node) const {
  if (Accelerator* memory = memory_of(node)) return *memory;
  Device& asked = device_asked_by(node, devices_);
  return asked.accelerator() != nullptr ? devices_.host() : asked;
}

Accelerator* Placement::memory_for(const Node& node, std::size_t input) const {
  if (memory_.empty() || steers(node)) return nullptr;
  const Port port = node.inputs[input];
  Accelerator* source = memory_of(*port.node);
  if (node.role != Role::assign && !flows_from(node, input)) return source;
  const bool by_value = node.role == Role::kernel && node.primitive->traits.takes_host_scalars &&
                        source == nullptr && !is_array(port.type());
  return by_value ? nullptr : memory_of(node);
}

const Placement::Uses* Placement::copies_of(Port port) const {
  const auto found = copies_.find(port);
  return found != copies_.end() ? &found->second : nullptr;
}

}  // namespace freshet::internal
