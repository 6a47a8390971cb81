// Names that match nothing, and names that a terminal would act on.
#include <algorithm>

#include "tests/support.h"

namespace {

TEST(Names, ThatMatchNothingAreErrors) {
  fr::Graph g;
  g.freeze("enc*");
  const fr::Value h = fr::nn::dense(fr::ones(g, {2, 1}), 1, {.name = "net/encoder"});
  const fr::Value y = fr::nn::batch_norm(h, true, {.name = "net/norm"});
  {
    const auto scope = g.scope("empty");
  }
  EXPECT_TRUE(
      fails_with([&] { evaluate(y); }, {"freeze: there is no scope \"enc*\"", "net/encoder"}));
  EXPECT_TRUE(fails_with([&] { g.variables("nte"); }, {"no scope called \"nte\"", "net/"}));
  EXPECT_TRUE(fails_with([&] { g.trainable_variables("net/enc"); }, {"net/enc\""}));
  EXPECT_TRUE(fails_with([&] { g.updates("norm"); }, {"updates", "net/norm"}));
  EXPECT_TRUE(fails_with([&] { g.collection("losses", "nte"); }, {"nte"}));
  EXPECT_TRUE(fails_with([&] { fr::summary(g, "nte"); }, {"nte"}));
  EXPECT_TRUE(g.variables("empty").empty() && g.updates("net/encoder").empty());
  EXPECT_TRUE(g.has_scope("net/") && g.has_scope("net/norm/gamma") && !g.has_scope("ne"));
  testing::internal::CaptureStderr();
  g.collection("losess");
  EXPECT_NE(testing::internal::GetCapturedStderr().find("\"losess\""), std::string::npos);
}

TEST(Names, NeverControlTheTerminal) {
  EXPECT_EQ(fr::escaped("\u00e9\x1b[2J\r\n\x7f\xc2\x9b\xff\xe2\x80\xae!"),
            "\u00e9\\x1b[2J\\x0d\\x0a\\x7f\\xc2\\x9b\\xff\\xe2\\x80\\xae!");
  const std::string name = "a\x1b[2J\xc2\x9b";
  static const fr::Primitive own{
      .name = name,
      .infer = [](const fr::Signature& s) { return s.inputs; },
      .cpu = [](const fr::Signature&) -> fr::Kernel { return [](const fr::KernelContext&) {}; }};
  fr::Graph g;
  const auto scope = g.scope(name);
  const fr::Value x = g.input(name, fr::f32, {-1, 1});
  const fr::Value loss = fr::mean(fr::nn::dense(x, 1));
  const fr::Value gathered = fr::apply(own, {x})[0];
  const fr::Trace trace;
  fr::Session session(g, {.strategy = replicas(2), .trace = trace});
  std::vector texts{fr::summary(g), fr::to_dot(g), fr::ImportReport{{}, {name}, {}, {}}.text(),
                    session.prepare({gathered}, {x}).traffic({noise({2, 1})}).gathers.at(0)};
  for (const std::function<void()>& mistake : std::vector<std::function<void()>>{
           [&] { fr::matmul(x, fr::ones(g, {2, 2})); }, [&] { session.run({loss}); },
           [&] { fr::data::read_text(name); },
           [&] { session.run({fr::assert_that(g.constant(false), name)}); },
           [&] { fr::Checkpoints(name).restore(session); }}) {
    try {
      mistake();
    } catch (const fr::Error& error) {
      texts.emplace_back(error.what());
    }
  }
  testing::internal::CaptureStdout();
  fr::Trainer(
      session,
      {.inputs = {x}, .loss = loss, .train = gathered, .metrics = {fr::metrics::mean(x, name)}})
      .fit(fr::data::Dataset::from_tensors({noise({2, 1})}).batch(2),
           {.callbacks = {fr::progress_bar({.unit = name})}});
  texts.insert(texts.end(), {testing::internal::GetCapturedStdout(), trace.summary()});
  ASSERT_EQ(texts.size(), 11);
  for (const std::string& text : texts) {
    EXPECT_NE(text.find("x1b[2J"), std::string::npos) << fr::escaped(text);
    EXPECT_EQ(text.find_first_of("\x1b\x9b"), std::string::npos) << fr::escaped(text);
  }
}

}  // namespace
