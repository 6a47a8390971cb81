// Small transformers with made-up weights, against the transformers library and against themselves.
#include "examples/models/transformers.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support.h"

namespace {

using examples::Config;

const std::string kGpt2 = R"({"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 2,
  "n_positions": 16, "vocab_size": 11, "eos_token_id": 4})";
const std::string kLlama = R"({"model_type": "llama", "hidden_size": 8, "num_attention_heads": 4,
  "num_key_value_heads": 2, "head_dim": 6, "num_hidden_layers": 2, "intermediate_size": 12,
  "max_position_embeddings": 16, "vocab_size": 11, "eos_token_id": [4, 99], "rope_theta": 20.0,
  "rope_scaling": {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0,
                   "high_freq_factor": 3.0, "original_max_position_embeddings": 32}})";

Config encoder(const std::string& architecture) {
  return {R"({"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2,
    "intermediate_size": 12, "max_position_embeddings": 16, "type_vocab_size": 2, "vocab_size": 11,
    "image_size": 4, "patch_size": 2, "id2label": {"0": "a", "1": "b", "2": "c"},
    "architectures": [")" +
              architecture + "\"]}",
          "config"};
}

/// Element i is offset + sin(0.37 i² + phase) / 2.
fr::Tensor wave(const fr::Shape& shape, double phase, double offset = 0) {
  Numbers values;
  for (std::int64_t i = 0; i < shape.elements(); ++i)
    values.push_back(offset + (std::sin((static_cast<double>(i * i) * 0.37) + phase) / 2));
  return fr::Tensor(values, shape).to(fr::f32);
}

/// Each tensor of the saved model is a wave whose phase is the sum of its key's bytes.
void load_waves(fr::Session& session) {
  const TemporaryFolder folder;
  const std::string path = folder.path() + "/model.safetensors";
  fr::export_weights(session, path);
  fr::TensorFile file = fr::read_safetensors(path);
  for (auto& [key, tensor] : file.tensors) {
    const bool is_gain = tensor.shape().rank() == 1 && key.ends_with("weight");
    tensor = wave(tensor.shape(), std::accumulate(key.begin(), key.end(), 0), is_gain ? 1 : 0);
  }
  fr::write_safetensors(path, file);
  fr::import_weights(session, folder.path());
}

fr::Tensor with_waves(const fr::Value& value, const fr::SessionOptions& options = {}) {
  fr::Session session(value.graph(), options);
  load_waves(session);
  return session.run({value})[0];
}

// The last three logits of transformers 5.27, which loaded files made by the same rule.
TEST(Transformers, GiveTheLogitsOfTheTransformersLibrary) {
  using Ids = const fr::Value&;
  const std::vector<std::pair<std::function<fr::Value(Ids)>, Numbers>> cases{
      {[](Ids x) { return examples::gpt2({kGpt2, "config"}, x); },
       {-0.837357, -1.939661, 1.853923}},
      {[](Ids x) { return examples::llama({kLlama, "config"}, x); },
       {-0.757966, -1.104882, 0.603427}},
      {[](Ids x) { return examples::bert(encoder("BertForMaskedLM"), x).logits; },
       {1.109517, -0.669303, 0.503062}},
      {[](Ids x) { return examples::bert(encoder("BertForSequenceClassification"), x).logits; },
       {-0.271456, 0.201183, -0.678299}},
      {[](Ids x) {
         return examples::vit(encoder("ViTForImageClassification"),
                              x.graph().constant(wave({1, 4, 4, 3}, 0)))
             .logits;
       },
       {1.434929, 0.685030, 1.413341}}};
  for (const auto& [model, expected] : cases) {
    fr::Graph g;
    const fr::Value logits = model(g.constant(fr::Tensor({3, 1, 4, 1, 5, 9}, {1, 6})));
    EXPECT_TRUE(near(with_waves(fr::slice(fr::flatten(logits, 0), 0, {-3})), expected, 2e-5));
  }
}

/// Greedily, by running the whole text again for each token.
Numbers without_cache(const examples::Decoder& decoder, Numbers text, int count) {
  fr::Graph g;
  const fr::Value ids = g.input("ids", fr::i32, {1, -1});
  const fr::Value next = fr::argmax(decoder.logits(ids));
  fr::Session session(g);
  load_waves(session);
  for (int i = 0; i < count; ++i)
    text.push_back(
        numbers(
            session.run({next}, {{ids, fr::Tensor(text, {1, std::ssize(text)}).to(fr::i32)}})[0])
            .back());
  return {text.end() - count, text.end()};
}

TEST(Generate, GivesEachPaddedPromptItsOwnTextAndStreamsIt) {
  for (const std::string& config : {kGpt2, kLlama}) {
    examples::Decoder decoder({config, "config"});
    EXPECT_EQ(decoder.stops, std::vector<std::int64_t>{4});
    decoder.stops.clear();
    Numbers expected = without_cache(decoder, {3, 1, 2, 8}, 7);
    for (const double token : without_cache(decoder, {5, 9}, 7)) expected.push_back(token);
    for (const int count : {1, 2}) {
      fr::Graph g;
      const fr::Value prompts =
          fr::as_batch(g.constant(fr::Tensor({3, 1, 2, 8, 0, 0, 5, 9}, {2, 4})));
      std::vector<fr::Tensor> streamed;
      const fr::Value text = examples::generate(
          decoder, prompts,
          {.tokens = 7,
           .sampling = {.temperature = 0},
           .present = prompts > 0,
           .on_tokens = [&](const fr::Tensor& tokens) { streamed.push_back(tokens); }});
      EXPECT_TRUE(near(with_waves(text, {.strategy = replicas(count)}), expected));
      ASSERT_EQ(streamed.size(), 7);
      for (int i = 0; i < 7; ++i) EXPECT_TRUE(near(streamed[i], {expected[i], expected[7 + i]}));
    }
  }
}

TEST(Generate, EndsAtAStopAndRefusesWhatDoesNotFit) {
  examples::Decoder decoder({kLlama, "config"});
  Numbers expected = without_cache(decoder, {5, 9}, 4);
  decoder.stops = {std::llround(expected.back())};
  expected.erase(std::ranges::find(expected, expected.back()) + 1, expected.end());
  const auto text = [&](const fr::Tensor& prompt, std::int64_t tokens) {
    fr::Graph g;
    const fr::Value ids = g.constant(prompt.reshaped({1, prompt.size()}));
    return with_waves(examples::generate(decoder, ids, {tokens, {.temperature = 0}, ids > 0}));
  };
  EXPECT_TRUE(near(text(std::vector{5, 9}, 14), expected));
  EXPECT_TRUE(near(text(std::vector{5, 9}, 1), {expected[0]}));
  EXPECT_TRUE(fails_with([&] { text(std::vector{5, 9}, 15); }, {"16 positions"}));
  EXPECT_TRUE(fails_with([&] { text(std::vector{5, 0}, 3); }, {"padded on the left"}));
}

TEST(Generate, DrawsFromTheTemperedAndTruncatedChances) {
  const std::vector<std::pair<examples::Sampling, Numbers>> cases{
      {{}, {0.1, 0.4, 0.2, 0.3}},
      {{.temperature = 0.5}, {1.0 / 30, 16.0 / 30, 4.0 / 30, 9.0 / 30}},
      {{.top_k = 3}, {0, 4.0 / 9, 2.0 / 9, 3.0 / 9}},
      {{.top_p = 0.6}, {0, 4.0 / 7, 0, 3.0 / 7}},
      {{.top_k = 2, .top_p = 0.5}, {0, 1, 0, 0}}};
  for (const auto& [sampling, shares] : cases) {
    fr::Graph g;
    const fr::Value logits =
        fr::broadcast_to(fr::log(g.constant({0.1F, 0.4F, 0.2F, 0.3F})), {20000, 4});
    EXPECT_TRUE(near(evaluate(fr::mean(fr::one_hot(sampling.draw(logits), 4), 0)), shares, 0.015));
  }
}

TEST(Lora, StartsAsTheModelAndMergesIntoIt) {
  for (const std::string& config : {kGpt2, kLlama}) {
    fr::Graph g;
    const examples::Decoder decoder({config, "config"});
    const examples::Lora lora{.rank = 2};
    const auto shared = g.scope("", fr::Reuse::automatic);
    const fr::Value ids = g.constant(fr::Tensor({3, 1, 4}, {1, 3}));
    const fr::Values logits{decoder.logits(ids), decoder.logits(ids, {.lora = lora})};
    fr::Session session(g);
    const std::vector<fr::Tensor> fresh = session.run(logits);
    EXPECT_TRUE(near(fresh[1], numbers(fresh[0])));
    load_waves(session);
    const std::vector<fr::Tensor> adapted = session.run(logits);
    EXPECT_FALSE(near(adapted[0], numbers(adapted[1]), 0.1));
    session.run({}, {}, {lora.merge(g)});
    for (const fr::Tensor& merged : session.run(logits))
      EXPECT_TRUE(near(merged, numbers(adapted[1]), 1e-3));
    const fr::Values slopes = fr::gradients(fr::sum(logits[1]), g.trainable_variables("lora"));
    EXPECT_GT(session.run({fr::global_norm(slopes)})[0].item<float>(), 0);
  }
}

TEST(Transformers, NameTheConfigThatIsWrong) {
  const TemporaryFolder folder;
  for (const auto& [from, to, cause] : std::vector<std::array<std::string, 3>>{
           {"}", "", "not valid JSON"},
           {"\"n_embd\": 8,", "", "no \"n_embd\""},
           {"\"n_embd\": 8", "\"n_embd\": \"8\"", "must be a number"},
           {"\"n_head\": 2", "\"n_head\": 3", "no multiple"},
           {"\"n_layer\": 2", "\"n_layer\": 1e9", "from 1 to 1024"},
           {"}", ", \"n_inner\": [3]}", "must be a number"},
           {"}", ", \"activation_function\": \"mish\"}", "\"mish\""},
           {"gpt2", "t5", "\"t5\""}}) {
    const std::string path =
        folder.write("config.json", std::string(kGpt2).replace(kGpt2.find(from), from.size(), to));
    fr::Graph g;
    EXPECT_TRUE(fails_with(
        [&] {
          examples::Decoder(Config::read(folder.path())).logits(fr::zeros(g, {1, 2}, fr::i32));
        },
        {path, cause}));
  }
}

}  // namespace
