// Streams the text that a GPT-2 or Llama model writes after a prompt.
#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "examples/models/transformers.h"
#include "examples/support/flags.h"
#include "examples/support/pretrained.h"
#include "examples/support/report.h"

namespace fr = freshet;

namespace {

struct Request {
  std::string model;
  std::string prompt;
  std::int64_t tokens = 0;
  examples::Sampling sampling{.temperature = 0.8, .top_k = 50};
};

constexpr std::int64_t kUsualTokens = 100;

/// Takes all but a last character that is not complete yet.
std::string take_characters(std::string& bytes) {
  std::size_t end = bytes.size();
  for (std::size_t back = 1; back <= std::min<std::size_t>(3, bytes.size()); ++back) {
    const std::size_t length =
        std::countl_one(static_cast<unsigned char>(bytes[bytes.size() - back]));
    if (length > back) end -= back;
    if (length != 1) break;
  }
  return std::exchange(bytes, bytes.substr(end)).substr(0, end);
}

void generate(const examples::Flags& flags, const Request& request) {
  if (request.model.empty()) throw fr::Error("give a model's folder with --model");
  const auto decoder = examples::Decoder::read(request.model);
  const examples::Tokenizer tokenizer = examples::tokenizer_for(decoder, request.model);
  std::vector<std::int32_t> prompt = tokenizer.encode(request.prompt);
  if (prompt.empty()) prompt = tokenizer.encode("\n");
  const std::int64_t room = decoder.context - std::ssize(prompt);
  if (room < std::max<std::int64_t>(request.tokens, 1))
    throw fr::Error(fmt::format(
        "the model takes {} tokens, and the prompt has {}; shorten it, or ask for fewer --tokens",
        decoder.context, prompt.size()));

  std::string pending = request.prompt;
  const auto print = [&](const fr::Tensor& token) {
    if (std::ranges::count(decoder.stops, token.item<std::int64_t>()) == 0)
      pending += tokenizer.decode(token.to_vector<std::int32_t>());
    examples::show(take_characters(pending));
  };
  fr::Graph g;
  const auto precision = fr::mixed_precision(g, flags.precision);
  const fr::Value text = examples::generate(
      decoder, g.constant(fr::Tensor(prompt, {1, std::ssize(prompt)})),
      {.tokens = request.tokens > 0 ? request.tokens : std::min(room, kUsualTokens),
       .sampling = request.sampling,
       .on_tokens = print});
  // One text leaves a second replica nothing to do.
  fr::SessionOptions options = flags.session_options();
  options.strategy = {};
  options.device = flags.devices.empty() ? "" : flags.devices[0];
  fr::Session session(g, options);
  examples::import_decoder(session, g, request.model);
  session.run({text});
  examples::report(pending);
}

}  // namespace

int main(int argc, char** argv) {
  Request request;
  return examples::run_program(
      {.name = "generate",
       .description = "Streams the text that a GPT-2 or Llama model writes after a prompt.",
       .trains = false,
       .extra = {{"--model", "A Hugging Face folder, or one that train_gpt wrote", &request.model},
                 {"--prompt", "The text to continue", &request.prompt},
                 {"--tokens", "The most to add; by default 100, or as many as fit",
                  &request.tokens},
                 {"--temperature", "Higher is more varied, and 0 takes the likeliest token",
                  &request.sampling.temperature},
                 {"--top-k",
                  "Draw from this many of the likeliest tokens; 0 is all",
                  &request.sampling.top_k,
                  {},
                  true},
                 {"--top-p", "And from the fewest of those whose chances add up to this",
                  &request.sampling.top_p}}},
      argc, argv, [&](const examples::Flags& flags) { generate(flags, request); });
}
