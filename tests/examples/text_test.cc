// The tokenizer, and train_gpt and generate as a user runs them.
#include "examples/support/pretrained.h"
#include "tests/programs.h"

namespace {

using Ids = std::vector<std::int32_t>;

const std::string kVocabulary =
    R"({"a": 0, "b": 1, "Ġ": 2, "1": 3, "ab": 4, "aa": 5, "Ġab": 6, "11": 7, "Ã": 8, "©": 9, "Ã©": 10, "<|endoftext|>": 11})";

std::string tokenizer_json(const std::string& pre_tokenizer) {
  return R"({"decoder": {"type": "ByteLevel"}, "added_tokens": [{"id": 12, "content": "<s>"}],
    "post_processor": {"type": "TemplateProcessing",
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "pre_tokenizer": )" +
         pre_tokenizer + R"(, "model": {"merges": [["a", "b"], "a a", "Ġ ab", "1 1"], "vocab": )" +
         kVocabulary + "}}";
}

TEST(Tokenizer, MergesByRankWithinWords) {
  const TemporaryFolder folder;
  folder.write("vocab.json", kVocabulary);
  folder.write("merges.txt", "#version: 0.2\r\na b\r\na a\r\n\r\nĠ ab\r\n1 1\r\nÃ ©");
  const examples::Tokenizer plain(folder.path());
  const std::string text = "aab  ab111é<|endoftext|>aaaaa";
  EXPECT_EQ(plain.encode(text), (Ids{0, 4, 2, 6, 7, 3, 10, 11, 5, 5, 0}));
  EXPECT_EQ(plain.decode(plain.encode(text)), text);
  folder.write("added_tokens.json", R"({"ba": 20})");
  EXPECT_EQ(examples::Tokenizer(folder.path()).encode("aba\x04"), (Ids{0, 20}));
  folder.write("tokenizer.json", tokenizer_json(R"({"type": "Sequence", "pretokenizers": [
    {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel"}]})"));
  EXPECT_EQ(examples::Tokenizer(folder.path()).encode("11 ab<s>"), (Ids{12, 3, 3, 6, 12}));
}

TEST(Tokenizer, NamesTheFileThatIsWrong) {
  const TemporaryFolder folder;
  const auto open = [&] { examples::Tokenizer(folder.path()).encode("az"); };
  EXPECT_TRUE(fails_with(open, {folder.path(), "no tokenizer.json"}));
  EXPECT_TRUE(fails_with(open, {folder.write("vocab.json", R"({"a": -1})"), "not a token's id"}));
  EXPECT_TRUE(fails_with(open, {folder.write("vocab.json", R"({"a": 1, "b": 1})"), "two tokens"}));
  folder.write("vocab.json", kVocabulary);
  EXPECT_TRUE(fails_with(open, {folder.write("merges.txt", "a b\nb a\n"), "line 2"}));
  EXPECT_TRUE(fails_with(open, {folder.write("merges.txt", ""), "no merges"}));
  folder.write("merges.txt", "a b");
  EXPECT_TRUE(fails_with(open, {folder.path(), "the byte 0x7a"}));
  EXPECT_TRUE(
      fails_with(open, {folder.write("tokenizer_config.json", R"({"add_prefix_space": true})"),
                        "add_prefix_space"}));
  EXPECT_TRUE(fails_with(
      open,
      {folder.write("tokenizer.json", tokenizer_json(R"({"type": "Metaspace"})")), "Metaspace"}));
  EXPECT_TRUE(
      fails_with(open, {folder.write("tokenizer.json", R"({"model": {"type": "WordPiece"}})"),
                        "only byte-level BPE"}));
}

std::string repeated(const std::string& line) {
  std::string text;
  for (int i = 0; i < 150; ++i) text += line;
  return text;
}

TEST(TrainGpt, LearnsATextThatGenerateContinuesAndLoraChanges) {
  const TemporaryFolder folder;
  const std::string first = folder.path() + "/first";
  const std::string second = folder.path() + "/second";
  const std::string command =
      "train_gpt --sequence-length 24 --steps 200 --learning-rate 0.01 --batch-size 8 --data ";
  const std::string scratch = command + folder.write("a.txt", repeated("the café opens\n")) +
                              " --layers 1 --width 32 --accumulate 2 --output " + first;
  const Outcome trained = run(scratch);
  ASSERT_EQ(trained.status, 0) << trained.output;
  EXPECT_LT(trained.number_after("bits per character: "), 0.3);
  const std::string write = "generate --temperature 0 --tokens 10 --prompt 'the c' --model ";
  EXPECT_EQ(run(write + first).output, "the café opens\n");
  EXPECT_TRUE(refuses(scratch, {first, "not empty"}));
  EXPECT_TRUE(refuses("generate --tokens 24 --model " + first, {"takes 24 tokens"}));
  EXPECT_TRUE(refuses("generate --top-p 2 --model " + first, {"top-p"}));
  EXPECT_FALSE(run("generate --help").has("--steps"));

  const Outcome tuned =
      run(command + folder.write("b.txt", repeated("the cat sat on tea\n")) +
          " --lora 8 --devices cpu:0,cpu:1 --pretrained " + first + " --output " + second);
  ASSERT_EQ(tuned.status, 0) << tuned.output;
  EXPECT_EQ(run(write + second).output, "the cat sat on \n");
  const auto table = [](const std::string& model) {
    return fr::read_safetensors(model + "/model.safetensors").tensors.at("transformer.wte.weight");
  };
  EXPECT_TRUE(near(table(second), numbers(table(first)), 0));
}

TEST(TrainGpt, ResumesOnlyItsOwnModelAndKeepsWhatTheFolderSays) {
  const TemporaryFolder folder;
  const std::string& root = folder.path();
  const std::string command =
      "train_gpt --sequence-length 8 --steps 3 --data " + folder.write("a.txt", repeated("abc\n"));
  for (const char* seed : {"1", "2"})
    ASSERT_EQ(
        run(command + " --layers 2 --width 8 --seed " + seed + " --output " + root + "/" + seed)
            .status,
        0);
  std::string config = contents_of(root + "/1/config.json").insert(1, R"("dtype": "bfloat16", )");
  for (const char* name : {"1/config.json", "2/config.json"}) folder.write(name, config);
  const std::string stops = R"({"eos_token_id": [97, 98, 99, 10]})";
  folder.write("1/generation_config.json", stops);
  const std::string tune =
      command + " --accumulate 2 --checkpoint-dir " + root + "/out/saved --pretrained " + root;
  EXPECT_TRUE(run(tune + "/1").has("step 4/4"));
  EXPECT_TRUE(refuses(tune + "/2", {"its pretrained model is not"}));
  ASSERT_EQ(run(tune + "/1 --output " + root + "/out").status, 0);
  EXPECT_EQ(examples::Config::read(root + "/out").text("dtype"), "float32");
  EXPECT_EQ(examples::Decoder::read(root + "/out").stops.size(), 5);

  folder.write("2/config.json",
               config.replace(config.find("\"n_layer\": 2"), 12, "\"n_layer\": 1"));
  EXPECT_TRUE(refuses("generate --model " + root + "/2", {"no place for", "h.1."}));
  fr::TensorFile file = fr::read_safetensors(root + "/1/model.safetensors");
  for (const bool differs : {false, true}) {
    file.tensors["lm_head.weight"] =
        differs ? noise({257, 8}) : file.tensors.at("transformer.wte.weight");
    fr::write_safetensors(root + "/1/model.safetensors", file);
    EXPECT_EQ(run("generate --top-k 0 --model " + root + "/1").has("tie_word_embeddings"), differs);
  }
}

}  // namespace
