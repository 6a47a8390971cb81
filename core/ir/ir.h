// The graph's representation: nodes in a tree of frames.
//
// A node's inputs lie in its own frame or an enclosing one. The exceptions are the roles that
// cross a frame's border, listed below. Within a frame, `nodes` is in program order, which is also
// a topological order: a loop or branch takes its place there when it is complete.
#pragma once

#include <freshet/graph.h>
#include <freshet/primitive.h>

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "core/tensor/hash.h"
#include "core/tensor/message.h"

namespace freshet::internal {

enum class Role : std::uint8_t {
  kernel,      // a primitive
  input,       // attributes: InputInfo
  constant,    // attributes: the Tensor
  variable,    // in the root; attributes: VariableInfo
  read,        // (variable)
  assign,      // (value, variable)
  identity,    // (value, others that it needs)
  stop,        // (value), without a gradient
  group,       // waits for its controls
  random_key,  // a hash of seed, step, iterations and the attribute, a RandomKey
  // These stand for a whole frame in its parent. Attributes: Construct.
  loop,    // (predicate inside, or count outside); gives the trip count
  branch,  // (predicate)
  // These bring values into a frame.
  carried,  // (initial value outside, next value inside); attributes: CarriedInfo
  item,     // (list outside, and the mirrored value if it restores one): an item for each pass;
            // attributes: ItemInfo
  // These follow a loop or branch, their first input, and bring values out.
  last,     // (loop, carried)
  merge,    // (branch, value if true, value if false unless the branch is always taken)
  collect,  // (loop or branch, value inside): a list; attributes: Collect
};

constexpr std::string_view names_of(Role /*any*/) {
  return "kernel input constant variable read assign identity stop group random_key loop branch "
         "carried item last merge collect";
}

struct Node;
struct Frame;

/// One output of a node.
struct Port {
  Node* node = nullptr;
  int index = 0;

  const Type& type() const;
  friend auto operator<=>(const Port&, const Port&) = default;
};
using Ports = std::vector<Port>;

struct SourceLine {
  const char* file = nullptr;
  int line = 0;
};

/// Mixed precision, as it stood where a composite was applied. See GraphState and BuildContext.
struct Policy {
  const Primitive* cast = nullptr;
  DType precision = f32;
};

/// How a node came about, and what its kernel must or may do. Copies and stand-ins keep them.
struct Marks {
  /// Its kernel or its gradient rule is a user's, and so is checked.
  bool is_users = false;
  /// Differentiation built it.
  bool is_gradient = false;
  /// Every replica computes it from the same inputs, and all must get the same bits.
  bool repeats_bits = false;
  /// Its f32 inputs were widened from 16 bits, so TF32 holds them exactly.
  bool has_narrow_inputs = false;
  Policy policy{};
};

struct Node {
  int id = 0;
  Role role = Role::kernel;
  /// For a write: it does not run merely because its frame does.
  bool on_request = false;
  /// For a collective: its kernel only starts the work, and the executor polls for it.
  bool arrives_later = false;
  Marks marks{};
  const Primitive* primitive = nullptr;
  Attributes attributes;
  Ports inputs;
  Types types;
  /// Control edges, from any frame: those that it was given, and that of the scope it was built in.
  std::vector<Node*> controls;
  Node* after = nullptr;
  Frame* frame = nullptr;
  const std::string* scope = nullptr;
  const std::string* device = nullptr;
  SourceLine source;

  template <class T>
  const T& get() const {
    return attributes.get<T>();
  }
};

inline const Type& Port::type() const { return node->types[index]; }

struct Frame {
  enum class Kind : std::uint8_t { root, loop, branch };

  Kind kind = Kind::root;
  Frame* parent = nullptr;
  int depth = 0;
  std::vector<Node*> nodes;
  /// Its loop or branch node; null while it is being built, and for good if that failed.
  Node* owner = nullptr;
  /// In a loop, the nodes before this index make up the test, and also run when it fails.
  std::size_t body_start = 0;
  int parallel_iterations = 1;
  /// For the true side of a branch: the other side is empty and never runs.
  bool always_taken = false;
  /// Whether gradients compute its values again instead of saving them.
  bool recompute = false;
  /// The writes in it and in the frames inside it.
  std::vector<Node*> writes;
  /// The nodes that bring its values out. A branch's merges are listed on its true side.
  std::vector<Node*> exits;

  /// Finished frames that this one repeats pass for pass, and whose values it may therefore use.
  struct Mirror {
    Frame* frame;
    bool reversed;
  };
  std::vector<Mirror> mirrors;
  /// The stand-in here for each value of theirs: a copy that computes it again, or a saved item.
  std::map<Port, Port> restored;
  /// The list that saves a value of this frame, and the node that gives a value's shape.
  std::map<Port, Port> saved;
  std::map<Port, Port> shapes;
};

/// The frames of a loop (one) or a branch (true, false).
struct Construct {
  std::vector<Frame*> frames;
};

struct Collect {
  Frame* frame;
  bool reversed;
};

struct CarriedInfo {
  bool changes_shape;
  FRESHET_FIELDS(changes_shape)
};

/// `reversed` takes the items from the end.
struct ItemInfo {
  bool reversed;
  FRESHET_FIELDS(reversed)
};

struct RandomKey {
  std::uint64_t id;
  FRESHET_FIELDS(id)
};

/// The attributes of the op that mixed precision adds.
struct Cast {
  DType dtype;
  FRESHET_FIELDS(dtype)
};

struct InputInfo {
  std::string name;
  /// Negative if it is not split.
  int split_axis;
  FRESHET_FIELDS(name, split_axis)
};

/// Whose state a variable is.
enum class Owner : std::uint8_t {
  model,
  optimizer,
  /// An optimizer's that sets itself up from zeros, so a checkpoint need not have it.
  optimizer_scratch,
  metric,
};
constexpr std::string_view names_of(Owner /*any*/) {
  return "model optimizer optimizer_scratch metric";
}

struct VariableInfo {
  std::string name;
  int index;
  VariableOptions options;
  Port initial;
  /// It would be trainable if its scope were not frozen.
  bool frozen = false;
  Owner owner = Owner::model;
  /// For a metric's total: what it is known by, however many metrics were built before it.
  std::string total{};

  /// Whether it is a weight, trained or frozen, or one of a norm's statistics.
  bool is_weight() const {
    return options.trainable || frozen ||
           (owner == Owner::model &&
            (name.ends_with("/moving_mean") || name.ends_with("/moving_variance")));
  }
};

/// What one `apply_gradients` built.
struct OptimizerStep {
  Node* op;
  /// Each variable, with its gradient, or the rows of that which are not zero.
  std::vector<std::pair<const Node*, Port>> gradients;
  /// With loss scaling: the bool that says whether the step is taken.
  Port is_finite{};
};

enum class CellKind : std::uint8_t { lstm, gru };
constexpr std::string_view names_of(CellKind /*any*/) { return "lstm gru"; }

/// The updates registered under one scope.
struct UpdateEntry {
  struct Use {
    Node* update;
    Node* result;  // may be null
  };
  const std::string* scope = nullptr;
  std::vector<Use> uses;
  /// The op last given out for them, kept so that asking again does not grow the graph.
  Node* all = nullptr;
};

/// What new nodes are built under.
struct BuildContext {
  Frame* frame = nullptr;
  const std::string* scope = nullptr;
  const std::string* device = nullptr;
  Node* after = nullptr;
  Reuse reuse = Reuse::no;
  /// The next random op's identity.
  std::uint64_t* random_id = nullptr;
  /// What products and convolutions of f32 values are computed in.
  DType precision = f32;
  Marks marks{};
};

struct RandomState {
  std::uint64_t seed;
  /// The runs that have drawn random bits.
  std::uint64_t steps;
};

struct GraphState : std::enable_shared_from_this<GraphState> {
  GraphState();

  Frame* root() { return &frames.front(); }
  const std::string* intern(std::string text) { return &*strings.insert(std::move(text)).first; }

  /// Held while nodes are added or a plan is made. Finished plans read only what never changes.
  std::recursive_timed_mutex mutex;
  std::deque<Node> nodes;
  std::deque<Frame> frames;
  std::set<std::string> strings;
  BuildContext context;
  std::uint64_t random_ops = 0;

  std::vector<Node*> variables;
  std::map<std::string, Node*, std::less<>> variables_by_name;
  std::map<std::string, int> layer_counts;
  std::vector<std::string> frozen_scopes;
  /// The scopes of the recurrent cells, whose weights PyTorch names and divides in its own way.
  std::map<std::string, CellKind> cells;
  /// How many metrics have each name.
  std::map<std::string, int> metric_counts;
  /// What optimizers have differentiated, and their steps.
  Ports losses;
  std::vector<OptimizerStep> optimizer_steps;
  std::vector<UpdateEntry> updates;
  std::map<const std::string*, std::size_t> updates_by_scope;
  std::map<std::string, std::vector<std::pair<const std::string*, Port>>, std::less<>> collections;
  /// Updates that their layers run unasked. A skipped training step undoes them too.
  std::vector<UpdateEntry::Use> unasked_updates;
  /// The op that casts, once mixed precision has been used; see `promoted`.
  const Primitive* cast = nullptr;
  /// Once f16 has been used.
  std::optional<LossScaling> loss_scaling;

  /// What `Value::graph()` returns; it does not own this state.
  Graph self;
  /// If it was loaded with its weights: where the session that saved it had got to.
  std::optional<RandomState> random_start;
};

inline bool is_construct(const Node& node) {
  return node.role == Role::loop || node.role == Role::branch;
}
/// Its primitive's name, or its role's.
std::string name_of(const Node& node);
/// `matmul in "encoder/fc1" (model.cc:41)`.
std::string describe(const Node& node);
/// Calls `action`, and turns whatever it throws into an Error that names the node.
template <class F>
decltype(auto) as_node(const Node& node, const F& action) {
  try {
    return action();
  } catch (...) {
    fail("{}: {}", describe(node), current_exception_text());
  }
}
/// Whether it is the type of a shape whose sizes are all known, which therefore needs no computing.
inline bool is_known_shape(const Type& type) {
  return type.dtype == DType::none && type.list_depth == 0 && type.shape.known();
}
/// Whether `frame` is `outer` or lies inside it.
bool within(const Frame* frame, const Frame* outer);

}  // namespace freshet::internal
