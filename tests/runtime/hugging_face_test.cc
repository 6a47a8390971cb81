// Importing folders as the transformers library saves them.
#include "tests/support.h"

namespace {

fr::Tensor counting(const fr::Shape& shape) {
  fr::Graph g;
  return evaluate(fr::reshape(fr::range(g, shape.elements(), fr::bf16), shape));
}

class HuggingFace : public testing::Test {
 protected:
  HuggingFace() {
    fr::Value x = fr::nn::embedding(g.constant({0}), 3, 2, {.name = "transformer/wte"});
    x = fr::nn::layer_norm(x, {.name = "transformer/LayerNorm", .center = false});
    fr::nn::dense(x, 6, {.name = "transformer/c_attn", .bias = false});
    fr::nn::dense(x, 2, {.name = "transformer/c_proj", .bias = false});
    fr::nn::dense(x, 3, {.name = "lm_head", .bias = false});
    fr::write_safetensors(folder.path() + "/one",
                          {{{"wte.weight", counting({3, 2})}, {"LayerNorm.gamma", counting({2})}}});
    fr::write_safetensors(folder.path() + "/two", {{{"c_attn.weight", counting({2, 6})},
                                                    {"c_proj.weight", counting({2, 2})}}});
  }
  std::string index(const std::string& map) const {
    return folder.write("model.safetensors.index.json", R"({"weight_map": )" + map + "}");
  }

  fr::Graph g;
  TemporaryFolder folder;
};

TEST_F(HuggingFace, ShardsTiesAndOlderLayoutsLoad) {
  index(R"({"wte.weight": "one", "c_attn.weight": "two", "c_proj.weight": "two"})");
  for (const int count : {1, 2}) {
    fr::Session session(g, {.strategy = replicas(count)});
    EXPECT_EQ(fr::import_weights(session, folder.path()).text(),
              "5 loaded; 0 missing; 0 mismatched; 0 unused");
    const auto held = [&](const char* name) { return session.get(g.variables(name).at(0)); };
    EXPECT_TRUE(near(held("transformer/LayerNorm"), {0, 1}));
    EXPECT_TRUE(near(held("transformer/c_proj"), {0, 1, 2, 3}));
    EXPECT_TRUE(near(held("lm_head"), {0, 2, 4, 1, 3, 5}));
  }
}

TEST_F(HuggingFace, ErrorsNameTheFileAndSetNothing) {
  fr::Session session(g);
  const auto import = [&] { fr::import_weights(session, folder.path()); };
  EXPECT_TRUE(fails_with(import, {folder.path(), "no model.safetensors"}));
  EXPECT_TRUE(fails_with(import, {index("["), "not valid JSON"}));
  EXPECT_TRUE(fails_with(import, {index(R"({"a": "../one"})"), "its own folder"}));
  index(R"({"a": "one", "b": "three"})");
  EXPECT_TRUE(fails_with(import, {folder.path() + "/three", "No such file"}));
  EXPECT_TRUE(fails_with(
      import, {folder.write("three", contents_of(folder.path() + "/one")), "another shard"}));
  EXPECT_TRUE(fails_with(
      import,
      {folder.write("three", contents_of(folder.path() + "/two").substr(0, 150)), "cut short"}));
  index(R"({"a": "one", "b": "two"})");
  folder.write("config.json", R"({"tie_word_embeddings": false})");
  EXPECT_TRUE(fails_with(import, {"1 missing: lm_head/kernel"}));
  EXPECT_TRUE(near(session.get(g.variables("transformer/LayerNorm")[0]), {1, 1}));
}

TEST(Importing, SparesAnInitializerUnlessAnotherNeedsIt) {
  fr::Graph g;
  int calls = 0;
  const fr::Variable a = g.variable("a", {}, calling(g.constant(1.0F), [&] { ++calls; }));
  const fr::Variable b = g.variable("b", {}, 2);
  fr::Session session(g);
  session.set(a, 5.0F);
  EXPECT_TRUE(near(session.run({a * b})[0], {10}));
  EXPECT_EQ(calls, 0);
  const fr::Variable copy = g.variable("copy", {}, a.read());
  fr::Session later(g);
  later.set(a, 5.0F);
  EXPECT_TRUE(near(later.get(copy), {1}));
}

TEST(Importing, RelaysKernelsOfSequencesAndVolumesAndKeepsSignedBytes) {
  fr::Graph g;
  const fr::Value line =
      fr::nn::conv1d(fr::reshape(g.constant({1.0F, 10.0F, 100.0F, 1000.0F}), {1, 2, 2}), 1, 2,
                     {.name = "line", .padding = 0, .bias = false});
  const fr::Value cube = fr::nn::conv3d(fr::reshape(fr::range(g, 8, fr::f32), {1, 2, 2, 1, 2}), 1,
                                        {2, 2, 1}, {.name = "cube", .padding = 0, .bias = false});
  const TemporaryFolder folder;
  const std::string path = folder.path() + "/file";
  const fr::Tensor bytes = std::vector<std::int8_t>{-128, 127};
  fr::write_safetensors(path, {{{"line.weight", counting({1, 2, 2})},
                                {"cube.weight", counting({1, 2, 2, 2, 1})},
                                {"bytes", bytes}}});
  fr::Session session(g);
  fr::import_weights(session, path);
  EXPECT_TRUE(near(session.run({line})[0], {3120}));
  EXPECT_TRUE(near(session.run({cube})[0],
                   {(2 * 1) + (4 * 2) + (6 * 3) + (1 * 4) + (3 * 5) + (5 * 6) + (7 * 7)}));
  EXPECT_EQ(to_string(fr::read_safetensors(path).tensors.at("bytes")), "i8[2] [-128, 127]");
}

}  // namespace
