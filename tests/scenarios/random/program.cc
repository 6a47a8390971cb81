// The generator of random programs.
#include "tests/scenarios/random/program.h"

#include <algorithm>
#include <random>

namespace random_programs {
namespace {

constexpr int kMaxDepth = 3;
constexpr int kNodeBudget = 90;

class Generator {
 public:
  explicit Generator(std::uint64_t seed) : random_(seed) {}

  Program run() {
    Ids visible;
    add({Kind::input}, visible);
    program_.root = block(visible, 4 + below(8));
    for (int i = 1 + below(3); i > 0; --i) program_.fetches.push_back(pick(visible));
    for (int i = below(3); i > 0; --i) program_.targets.push_back(any_value());
    program_.requests_updates = below(2) == 0;
    program_.sizes_known = below(3);
    return program_;
  }

 private:
  using Ids = std::vector<int>;

  int below(std::size_t bound) { return static_cast<int>(random_() % bound); }
  /// Recent values are likelier, which makes long dependency chains.
  int pick(const Ids& visible) {
    return visible[visible.size() - 1 -
                   below(below(2) == 0 ? visible.size()
                                       : std::min<std::size_t>(2, visible.size()))];
  }
  /// From any frame, finished or not.
  int any_value() { return values_[below(values_.size())]; }
  Node& node(int id) { return program_.nodes[id]; }

  int create(Node made) {
    made.frame = frames_.empty() ? -1 : frames_.back();
    program_.nodes.push_back(std::move(made));
    return static_cast<int>(program_.nodes.size()) - 1;
  }

  int add(Node made, Ids& visible) {
    const int id = create(std::move(made));
    visible.push_back(id);
    values_.push_back(id);
    return id;
  }

  Ids block(Ids& visible, int length) {
    Ids statements;
    for (int i = 0; i < length; ++i) {
      Node made{Kind::input};
      while (below(5) == 0) made.controls.push_back(any_value());
      const bool may_nest =
          std::ssize(frames_) < kMaxDepth && std::ssize(program_.nodes) < kNodeBudget;
      statements.push_back(may_nest && below(10) < 3 ? construct(made, visible)
                                                     : simple(made, visible));
    }
    return statements;
  }

  int simple(Node made, Ids& visible) {
    constexpr std::array kKinds{Kind::blend,     Kind::blend,   Kind::product, Kind::product,
                                Kind::wave,      Kind::dropout, Kind::norm,    Kind::norm,
                                Kind::read,      Kind::read,    Kind::assign,  Kind::update,
                                Kind::assign_add};
    made.kind = kKinds[below(kKinds.size())];
    if (made.kind != Kind::read) made.arguments.push_back(pick(visible));
    if (made.kind == Kind::blend || made.kind == Kind::product)
      made.arguments.push_back(pick(visible));
    made.which = below(made.kind == Kind::norm ? kNorms : kPlainVariables);
    made.mode = static_cast<Mode>(below(4));
    return add(made, visible);
  }

  int construct(Node made, Ids& visible) {
    constexpr std::array kKinds{Kind::while_loop, Kind::while_loop, Kind::scan,
                                Kind::cond,       Kind::cond,       Kind::recompute};
    made.kind = kKinds[below(kKinds.size())];
    made.option = below(3) == 0;
    const int id = create(made);
    frames_.push_back(id);
    std::vector<Node> exits = made.kind == Kind::while_loop || made.kind == Kind::scan
                                  ? loop(id, visible)
                                  : branches(id, visible);
    frames_.pop_back();
    for (Node& exit : exits) {
      exit.owner = id;
      const int result = add(exit, visible);
      node(id).exits.push_back(result);
    }
    return id;
  }

  void add_block(int id, Ids& visible, int length) {
    const Ids statements = block(visible, length);
    node(id).blocks.push_back(statements);
  }

  std::vector<Node> loop(int id, const Ids& outer) {
    const bool is_scan = node(id).kind == Kind::scan;
    node(id).which = is_scan ? 1 + below(3) : below(4);
    Ids visible = outer;
    Ids entries;
    for (int i = 1 + below(2); i > 0; --i)
      entries.push_back(add({.kind = Kind::parameter, .arguments = {pick(outer)}}, visible));
    const Ids parameters = entries;
    if (is_scan) {
      Ids rows(node(id).which);
      for (int& row : rows) row = pick(outer);
      entries.push_back(add({.kind = Kind::row, .arguments = rows}, visible));
    } else {
      add_block(id, visible, std::max(below(4) - 1, 0));
      if (below(3) == 0) node(id).arguments = {pick(visible)};
    }
    node(id).entries = entries;
    add_block(id, visible, 1 + below(5));
    std::vector<Node> exits;
    for (const int parameter : parameters) {
      node(parameter).arguments.push_back(pick(visible));
      exits.push_back({.kind = Kind::result, .arguments = {parameter}});
    }
    if (is_scan) exits.push_back({.kind = Kind::stacked, .arguments = {pick(visible)}});
    return exits;
  }

  std::vector<Node> branches(int id, const Ids& outer) {
    const bool is_cond = node(id).kind == Kind::cond;
    if (is_cond) node(id).arguments = {pick(outer)};
    std::vector<Node> exits(1 + below(2), {Kind::result});
    for (int side = 0; side < (is_cond ? 2 : 1); ++side) {
      Ids visible = outer;
      add_block(id, visible, below(5));
      for (Node& exit : exits) exit.arguments.push_back(pick(visible));
    }
    return exits;
  }

  std::mt19937_64 random_;
  Program program_;
  Ids frames_;
  Ids values_;
};

}  // namespace

Program generate(std::uint64_t seed) { return Generator(seed).run(); }

}  // namespace random_programs
