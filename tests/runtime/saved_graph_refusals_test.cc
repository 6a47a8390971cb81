// Saved graphs: the files and interfaces that are refused.
#include <filesystem>

#include "runtime/io/checkpoint.h"
#include "tests/support.h"

namespace {

struct BadGraphs : testing::Test {
  /// A file with good checksums around that text.
  void write(const std::string& text, const std::string& version = "1") const {
    fr::TensorFile file = fr::internal::bare_checkpoint(
        path, {{{"freshet.graph", std::vector<std::uint8_t>(text.begin(), text.end())}}}, {});
    file.metadata["freshet.graph"] = version;
    fr::internal::write_checkpoint(path, file);
  }
  testing::AssertionResult is_refused(const std::string& why) {
    return fails_with([&] { fr::load_graph(g, path); }, {path, why});
  }

  TemporaryFolder folder;
  std::string path = folder.path() + "/bad.freshet";
  fr::Graph g;
};

/// Nodes 0 to 2, and frames 1 to 3: a loop, and a branch's sides.
constexpr const char* kStart = R"(frame {is_loop=true}
frame {}
frame {}
node {role=input}	{name="x", shape=[2, 3]}
node {role=constant}	{scalar=[i64, 2]}
node {role=input}	{name="flag", dtype=bool}
)";
constexpr const char* kLoop = "node {role=loop, inputs=[[1, 0]]}\t{frames=[1]}\n";
constexpr const char* kBranch = "node {role=branch, inputs=[[2, 0]]}\t{frames=[2, 3]}\n";

std::string op(const std::string& name, const std::string& inputs,
               const std::string& attributes = "") {
  return "node {op=\"" + name + "\", inputs=[" + inputs + "], gives=[f32]}\t" + attributes + '\n';
}

TEST_F(BadGraphs, ThatBreakARuleAreRefusedWithTheLine) {
  const std::string inside = "node {role=identity, frame=1, inputs=[[0, 0]]}\n";
  const std::string list = inside + kLoop + "node {role=collect, inputs=[[4, 0], [3, 0]]}\t{}\n";
  const std::vector<std::pair<std::string, std::string>> cases{
      {op("exp", "[3, 0]"), "line 7 of its graph: there is no node 3"},
      {op("exp", "[0, 1]"), "node 0 has no value 1"},
      {op("add", "[0, 0]"), "add cannot take 1 inputs"},
      {op("teleport", "[0, 0]"), "there is no op \"teleport\""},
      {op("exp", "[1, 0]"), "it takes floats"},
      {op("reshape", "[0, 0], [0, 0]", "{}"), "input 1 of reshape must be a shape"},
      {op("transpose", "[0, 0]", "{order=[0, 0]}"), "name each axis"},
      {op("reduce", "[0, 0]", "{axes=[2]}"), "there is no axis 2"},
      {op("split", "[0, 0]", "{count=2000000000}"), "cannot have 1 outputs"},
      {op("row_norm", "[0, 0], [0, 0], [0, 0]", "{}"), "must be f32[3]"},
      {op("gather", "[0, 0], [1, 0]", "{positions={run=0}}"), "\"positions\" is unknown"},
      {op("cast", "[0, 0]", "{dtype=i32}"), "does not give the dtypes"},
      {"node {colour=2}\n", "\"colour\" is unknown"},
      {"node {role=group, frame=9}\n", "there is no frame 9"},
      {"node {role=group, controls=[3]}\n", "there is no node 3"},
      {"node {role=read, inputs=[[0, 0]]}\n", "node 0 is not a variable"},
      {"node {role=constant}\t{tensor=\"gone\"}\n", "there is no tensor \"gone\""},
      {"node {role=group, scope=\"" + std::string(2000, 'a') + "\"}\n", "more than 1024 bytes"},
      {"node {role=loop, inputs=[[0, 0]]}\t{frames=[1]}\n", "it needs a count"},
      {"node {role=variable, inputs=[[0, 0]]}\t{name=\"v\"}\n" + std::string(kLoop) + kBranch,
       "needs a run"},
      {kLoop, "a frame has no loop or branch"},
      {std::string(kLoop) + kLoop, "frame 1 cannot be its own"},
      {inside + op("exp", "[3, 0]"), "node 3 is out of its reach"},
      {kLoop + inside, "its frame is finished"},
      {inside + "node {role=group, controls=[3]}\n" + kLoop + kBranch,
       "node 4 waits for a later one"},
      {"node {role=carried, frame=1, inputs=[[0, 0], [1, 0]]}\t{}\n" + std::string(kLoop),
       "does not go with"},
      {list + op("exp", "[5, 0]"), "input 0 of exp must be a tensor"},
      {list + "node {role=item, frame=2, inputs=[[5, 0]]}\t{}\n",
       "node 5 is no list for its frame"}};
  for (const auto& [lines, why] : cases) {
    write(kStart + lines + "graph {}\n");
    EXPECT_TRUE(is_refused(why)) << lines;
  }
  std::string deep;
  for (int i = 0; i < 100; ++i) deep += "frame {parent=" + std::to_string(i) + "}\n";
  write(deep);
  EXPECT_TRUE(is_refused("nest at most 64 deep"));
  write(kStart);
  EXPECT_TRUE(is_refused("lacks the last line"));
  EXPECT_EQ(fr::to_text(g), "");
}

TEST_F(BadGraphs, ThatTakeWhatABranchDidNotSaveFailTheirRun) {
  write(R"(frame {}
frame {}
frame {}
frame {}
node {role=input}	{name="x", shape=[64]}
node {role=input}	{name="flag", dtype=bool}
node {role=branch, inputs=[[1, 0]]}	{frames=[1, 2]}
node {role=collect, inputs=[[2, 0], [0, 0]]}	{side=1}
node {role=item, frame=3, inputs=[[3, 0]]}	{}
node {op="exp", frame=3, inputs=[[4, 0]], gives=[f32]}
node {role=branch, inputs=[[1, 0]]}	{frames=[3, 4]}
node {role=merge, inputs=[[6, 0], [5, 0], [0, 0]]}
graph {inputs=[["x", [0, 0]], ["flag", [1, 0]]], outputs=[["y", [7, 0]]]}
)");
  const fr::Interface io = fr::load_graph(g, path);
  fr::Session session(g, {.passes = fr::Passes::none()});
  EXPECT_TRUE(fails_with(
      [&] {
        session.run(io.outputs.items(),
                    {{io.inputs.at("x"), noise({64})}, {io.inputs.at("flag"), true}});
      },
      {"a branch that was not taken"}));
}

TEST_F(BadGraphs, ThatAreDamagedNewerOrOversizedAreRefused) {
  write("graph {}\n", "2");
  EXPECT_TRUE(is_refused("version 2, which needs a newer Freshet"));
  write("graph {}\n");
  const std::string good = contents_of(path);
  for (std::size_t i = 0; i < good.size(); ++i) {
    std::string changed = good;
    changed[i] ^= 1;
    for (const std::string& contents : {changed, good.substr(0, i)}) {
      folder.write("bad.freshet", contents);
      EXPECT_TRUE(is_refused("cannot read")) << i;
    }
  }
  // The file has a hole of 1 GiB, which is not read.
  const std::string header =
      R"({"__metadata__":{"freshet.graph":"1"},"freshet.graph":{"dtype":"U8","shape":[1073741824],"data_offsets":[0,1073741824]}})";
  folder.write("bad.freshet", static_cast<char>(header.size()) + std::string(7, '\0') + header);
  std::filesystem::resize_file(path, 8 + header.size() + (1ULL << 30));
  EXPECT_TRUE(is_refused("1073741824 bytes of text, and the most is"));

  const fr::Graph empty;
  fr::Session session(empty);
  fr::save_checkpoint(session, path);
  EXPECT_TRUE(is_refused("not a saved graph; load_checkpoint"));
}

TEST_F(BadGraphs, AreNotWrittenNorLoadedIntoAGraphThatIsInUse) {
  const fr::Value x = g.input("x", fr::f32, {});
  fr::Value inner;
  repeat(1, x, [&](const fr::Value& y) { return inner = -y; });
  fr::Graph other;
  const std::vector<std::pair<fr::Interface, std::string>> cases{
      {{{}, {{"y", x + 1}}}, "name it among the inputs"},
      {{{{"x", x}, {"z", x + 1}}}, "cannot be fed"},
      {{{{"x", x}}, {{"y", inner}}}, "lies in a loop or branch"},
      {{{{"x", x}}, {{"y", x}, {"y", x}}}, "two outputs are called \"y\""},
      {{{}, {{"y", other.constant(1)}}}, "another graph"},
      {{.metadata = {{"freshet.graph", "3"}}}, "is reserved"}};
  for (const auto& each : cases)
    EXPECT_TRUE(fails_with([&] { fr::save_graph(g, path, each.first); }, {path, each.second}));
  EXPECT_FALSE(std::filesystem::exists(path));
  fr::save_graph(g, path, {});
  EXPECT_TRUE(is_refused("it needs a new Graph"));
}

}  // namespace
