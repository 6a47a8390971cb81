// Saved graphs: what a loaded one can do.
#include <cmath>
#include <filesystem>

#include "ops/defs/registry.h"
#include "runtime/io/graph/saved_ops.h"
#include "tests/support.h"

namespace {

struct SavedGraphs : testing::Test {
  TemporaryFolder folder;
  std::string path = folder.path() + "/model.freshet";
  fr::Graph g;
  fr::Graph loaded;
};

/// A classifier of sequences, with a large table, a loop, batch norm and dropout.
fr::Interface classifier(fr::Graph& g) {
  const fr::Value ids = g.input("ids", fr::i32, {-1, 3});
  const fr::Value training = g.input("training", fr::boolean, {});
  const fr::Value words = fr::nn::embedding(ids, 1024, 4, {.name = "words"});
  const fr::Value states = fr::scan(
      [&](const fr::Value& state, const fr::Value& word) {
        return fr::cast(fr::tanh(fr::nn::batch_norm(fr::nn::dense(state + word, 4), training)),
                        fr::f32);
      },
      fr::transpose(words, {1, 0, 2}), fr::mean(words, 1), {.recompute = true});
  const fr::Value logits = fr::nn::dense(fr::nn::dropout(fr::max(states, 0), 0.3, training), 2);
  const fr::Value loss = fr::nn::mean_softmax_cross_entropy(logits, fr::sum(ids, 1) % 2);
  return {{{"ids", ids}, {"training", training}}, {{"loss", loss}}, {}, {{"about", "parity"}}};
}

void add_step(fr::Interface& io) {
  io.targets.emplace_back("train",
                          fr::Adam({.learning_rate = 0.05}).minimize(io.outputs.at("loss")));
}

fr::Tensor batch(int step) {
  return {std::vector{step, 7, 1000, 3, 7, 2 * step, 5, 9, 1, 8, 8, 2}, {4, 3}};
}

/// The losses of three steps, and then all the variables.
std::vector<Numbers> train(fr::Session& session, const fr::Interface& io) {
  std::vector<Numbers> seen;
  for (int step = 0; step < 3; ++step) {
    seen.push_back(
        numbers(session.run({io.outputs.at("loss")},
                            {{io.inputs.at("ids"), batch(step)}, {io.inputs.at("training"), true}},
                            {io.targets.at("train")})[0]));
  }
  for (const fr::Variable& variable : io.outputs.at("loss").graph().variables())
    seen.push_back(numbers(session.get(variable)));
  return seen;
}

TEST_F(SavedGraphs, GoOnTrainingBitForBitWithLossScalingOnOneDeviceOrMirrored) {
  const auto half = fr::mixed_precision(g, fr::f16, {.initial = 1e7, .growth_interval = 2});
  fr::Interface io = classifier(g);
  add_step(io);
  for (const fr::Strategy& strategy : {fr::Strategy(), replicas(2)}) {
    fr::Session original(g, {.strategy = strategy, .seed = 5});
    for (int i = 0; i < 3; ++i) train(original, io);
    fr::save_graph(original, path, io);
    fr::Graph again;
    const fr::Interface same = fr::load_graph(again, path);
    fr::Session resumed(again, {.strategy = strategy});
    EXPECT_EQ(train(resumed, same), train(original, io));
    EXPECT_EQ(same.metadata, io.metadata);
    const auto steps = resumed.get(fr::global_step(again)).item<int>();
    EXPECT_TRUE(steps > 3 && steps < 12)
        << "some steps are skipped, but " << steps << " were taken";
  }
}

TEST_F(SavedGraphs, WithoutWeightsStartAsTheOriginalDoesAndGrowAlike) {
  g.freeze("words");
  fr::Interface io = classifier(g);
  g.add_to_collection("penalties", fr::sum(g.variables("dense")[0].read()));
  fr::metrics::mean(io.outputs.at("loss"));
  {
    const auto empty = g.scope("empty");
  }
  fr::save_graph(g, path, io);
  fr::Interface same = fr::load_graph(loaded, path);
  EXPECT_FALSE(fr::read_checkpoint(path).tensors.contains("words/table"));
  EXPECT_EQ(fr::to_text(loaded), fr::to_text(g));
  EXPECT_TRUE(loaded.has_scope("empty"));
  for (fr::Interface* each : {&io, &same}) {
    fr::Value& loss = each->outputs[0].second;
    loss += fr::sum(fr::nn::dropout(
        fr::nn::dense(fr::reshape(loss.graph().collection("penalties")[0], {1, 1}), 9), 0.5));
    fr::metrics::mean(loss);
    add_step(*each);
    EXPECT_EQ(loss.graph().updates().size(), 1);
    EXPECT_FALSE(loss.graph().variable("words/more", {}, 0.0F).trainable());
  }
  EXPECT_EQ(fr::summary(loaded), fr::summary(g));
  fr::Session original(g, {.seed = 3});
  fr::Session fresh(loaded, {.seed = 3});
  EXPECT_EQ(train(fresh, same), train(original, io));
}

TEST_F(SavedGraphs, AreCheckpointsTooAndCanBeSavedAgain) {
  fr::Interface io = classifier(g);
  add_step(io);
  fr::Session original(g, {.seed = 5});
  train(original, io);
  fr::save_graph(original, path, io);
  const std::string first = contents_of(path);

  fr::Session restored(g);
  EXPECT_TRUE(fr::load_checkpoint(restored, path).tensors.empty());
  fr::Session imported(g);
  EXPECT_TRUE(fr::import_weights(imported, path).missing.empty());
  EXPECT_EQ(numbers(imported.get(g.variables()[0])), numbers(original.get(g.variables()[0])));

  const fr::Interface same = fr::load_graph(loaded, path);
  fr::Session resumed(loaded, {.seed = 5});
  fr::save_graph(resumed, path, same);
  EXPECT_TRUE(contents_of(path) == first);
  // Its weights are now its initial values.
  fr::save_graph(loaded, path, same);
  fr::Graph third;
  const fr::Interface third_io = fr::load_graph(third, path);
  fr::Session from_initializers(third);
  fr::Session reseeded(third, {.seed = 6});

  const std::vector<Numbers> expected = train(original, io);
  EXPECT_EQ(train(restored, io), expected);
  EXPECT_EQ(train(from_initializers, third_io), expected);
  EXPECT_NE(train(reseeded, third_io), expected);
}

TEST_F(SavedGraphs, ThatATrainerHasFittedCanBeFittedWithItsChecks) {
  const fr::Value x = g.input("x", fr::f32, {-1, 1});
  const fr::Value loss = fr::mean(fr::sqrt(fr::abs(fr::nn::dense(x, 1, {.bias = false}))));
  const fr::Interface io{{{"x", x}}, {{"loss", loss}}, {{"train", fr::Sgd().minimize(loss)}}};
  const auto fit = [](fr::Session& session, const fr::Interface& own, float value) {
    return fr::Trainer(session, {.inputs = own.inputs.items(),
                                 .loss = own.outputs.at("loss"),
                                 .train = own.targets.at("train")})
        .fit(fr::data::Dataset::from_tensors({column({value, 2})}).batch(2));
  };
  fr::Session original(g);
  fit(original, io, 1);
  fr::save_graph(original, path, io);
  const fr::Interface same = fr::load_graph(loaded, path);
  fr::Session resumed(loaded);
  EXPECT_EQ(fit(resumed, same, 3), fit(original, io, 3));
  EXPECT_TRUE(fails_with([&] { fit(resumed, same, NAN); }, {"not finite", "saved_graph_test.cc:"}));
}

TEST_F(SavedGraphs, HoldEachLargeTensorOnceAndEveryKindOfVariable) {
  const fr::Tensor large = noise({100, 100});
  const fr::Variable changed = g.variable("changed", {100, 100}, noise({100, 100}, fr::f32, 2));
  const fr::Variable kept = g.variable("kept", {100, 100}, large);
  const fr::Variable small = g.variable("small", {}, 2.0F);
  const fr::Variable copy = g.variable("copy", {}, small.read(), {.transient = true});
  const fr::Variable count = g.variable("count", {}, 0.0F, {.holding = fr::Holding::sync_on_read});
  const fr::Value odd = g.constant(std::int64_t{(1LL << 60) + 1});
  fr::Session session(g, {.strategy = replicas(2)});
  session.run({changed.assign(-changed.read()), small.assign(7), count.assign(5)});
  fr::save_graph(session, path,
                 {{},
                  {{"zero", fr::max(fr::abs(kept - g.constant(large)))},
                   {"copy", copy},
                   {"count", count},
                   {"odd", odd % 2}}});
  EXPECT_LT(std::filesystem::file_size(path), 90'000);
  const fr::Interface io = fr::load_graph(loaded, path);
  Numbers results;
  for (const fr::Tensor& result :
       fr::Session(loaded, {.strategy = replicas(3)}).run(io.outputs.items()))
    results.push_back(result.item<double>());
  EXPECT_EQ(results, (Numbers{0, 2, 5, 1}));
}

struct Power {
  int exponent = 1;
  FRESHET_FIELDS(exponent)
};

TEST_F(SavedGraphs, FindAUsersOpsByName) {
  // It has the name of one of the library's, and is not taken for that.
  static const fr::Primitive power{
      .name = "pow", .attributes = Power{}, .decompose = [](const fr::Forward& f) {
        return fr::Values{fr::pow(f.inputs[0], f.get<Power>().exponent)};
      }};
  const fr::Value x = g.input("x", fr::f32, {});
  fr::save_graph(g, path, {{{"x", x}}, {{"y", fr::apply(power, {x}, Power{3})[0]}}});
  EXPECT_TRUE(fails_with([&] { fr::load_graph(loaded, path); }, {path, "own op \"pow\"", "`ops`"}));
  const fr::Interface io = fr::load_graph(loaded, path, {.ops = {&power}});
  const fr::Value input = io.inputs.at("x");
  EXPECT_TRUE(near(evaluate(fr::gradients(io.outputs.at("y"), {input})[0], {{input, 2}}), {12}));

  static const fr::Primitive unreadable{.name = "unreadable", .decompose = power.decompose};
  EXPECT_TRUE(fails_with(
      [&] {
        fr::save_graph(g, path, {{{"x", x}}, {{"y", fr::apply(unreadable, {x}, Power{})[0]}}});
      },
      {path, "unreadable", "set its record's `attributes`"}));
}

TEST_F(SavedGraphs, KeepACustomGradientThatWasBuiltAndRefuseToBuildAnother) {
  const fr::Value x = g.input("x", fr::f32, {});
  const fr::Value y = fr::custom_gradient({fr::floor(x)}, {x},
                                          [](const fr::Backward& b) { return b.gradients; })[0] *
                      3;
  fr::save_graph(g, path, {{{"x", x}}, {{"y", y}, {"slope", fr::gradients(y, {x})[0]}}});
  const fr::Interface io = fr::load_graph(loaded, path);
  EXPECT_TRUE(
      near(evaluate(io.outputs.at("y") + io.outputs.at("slope"), {{io.inputs.at("x"), 2.5}}), {9}));
  EXPECT_TRUE(fails_with([&] { fr::gradients(io.outputs.at("y"), {io.inputs.at("x")}); },
                         {"custom_gradient (saved_graph_test.cc:", "before saving"}));
}

TEST_F(SavedGraphs, AreNotHeldUpByFunctionsOrAbandonedFramesThatTheInterfaceDoesNotNeed) {
  const fr::Value x = g.input("x", fr::f32, {});
  const fr::Value shown = fr::print(x);
  g.add_to_collection("shown", shown);
  fr::Value inner;
  EXPECT_THROW(repeat(2, x,
                      [&](const fr::Value& y) -> fr::Value {
                        inner = repeat(2, y, [&](const fr::Value& z) {
                          return fr::nn::batch_norm(fr::reshape(z, {1, 1}), true), z;
                        });
                        throw fr::Error("no");
                      }),
               fr::Error);
  const fr::Value waits = fr::with_dependencies({inner}, x);
  const fr::Value y = repeat(3, x, [](const fr::Value& z) { return z * 2; });
  const auto save = [&](const fr::Value& output) {
    fr::save_graph(g, path, {{{"x", x}}, {{"y", output}}});
  };
  EXPECT_TRUE(fails_with([&] { save(shown); }, {path, "observe", "build the graph without it"}));
  EXPECT_TRUE(fails_with([&] { save(waits); }, {path, "not built to the end"}));
  save(y);
  const fr::Interface io = fr::load_graph(loaded, path);
  EXPECT_TRUE(near(evaluate(io.outputs.at("y"), {{io.inputs.at("x"), 1}}), {8}));
  EXPECT_TRUE(loaded.updates().empty());
  EXPECT_TRUE(fails_with([&] { evaluate(loaded.collection("shown")[0], {{io.inputs.at("x"), 1}}); },
                         {"\"observe\", which the graph's file could not hold"}));
}

TEST_F(SavedGraphs, NameSourceFilesWithoutTheirFolders) {
  const fr::Value x = g.input("x", fr::i32, {});
  const auto scope = g.scope("lookup");
  const int line = __LINE__ + 1;
  fr::save_graph(g, path, {{{"x", x}}, {{"y", fr::gather(g.constant({1, 2}), x)}}});
  EXPECT_EQ(contents_of(path).find("tests/"), std::string::npos);
  const fr::Interface io = fr::load_graph(loaded, path);
  EXPECT_TRUE(fails_with([&] { evaluate(io.outputs.at("y"), {{io.inputs.at("x"), 2}}); },
                         {"gather in \"lookup\" (saved_graph_test.cc:" + std::to_string(line)}));
}

TEST_F(SavedGraphs, CanHoldEveryOpOfTheLibrary) {
  for (const auto& [name, record] : fr::internal::library_ops().by_name())
    EXPECT_NE(fr::internal::find_saved_op(name), nullptr) << name;
}

// The file never changes. It has each op of version 1, and what they gave when it was written.
TEST_F(SavedGraphs, OfVersion1KeepTheNamesAndAttributesOfTheirOps) {
  const fr::Interface io =
      fr::load_graph(loaded, FRESHET_SOURCE_DIR "/tests/runtime/fixtures/version1_ops.freshet");
  const fr::Feeds feeds{{io.inputs.at("x"), evaluate(io.outputs.at("given"))}};
  EXPECT_TRUE(near(evaluate(io.outputs.at("y"), feeds),
                   numbers(evaluate(io.outputs.at("expected"))), 1e-2));
}

// The file never changes. It was saved after one step on x = 1, from w = 0.5, of
//   h = x; three times: h = h > 0.6 ? sin(w h) : w h + 1, recomputed;  loss = (h - 0.25)²
// with SGD at a rate of 0.1 and a momentum of 0.5.
TEST_F(SavedGraphs, OfVersion1StillTrain) {
  const fr::Interface io =
      fr::load_graph(loaded, FRESHET_SOURCE_DIR "/tests/runtime/fixtures/version1.freshet");
  EXPECT_EQ(io.metadata.at("about"), "a fixture");
  fr::Session session(loaded);
  double w = 0.5;
  double velocity = 0;
  for (const double x : {1.0, 0.2, 2.0}) {
    double h = x;
    double slope = 0;
    for (int i = 0; i < 3; ++i) {
      slope = (h + (w * slope)) * (h > 0.6 ? std::cos(w * h) : 1);
      h = h > 0.6 ? std::sin(w * h) : (w * h) + 1;
    }
    velocity = (0.5 * velocity) + (2 * (h - 0.25) * slope);
    w -= 0.1 * velocity;
    if (x == 1) continue;
    EXPECT_TRUE(near(
        session.run({io.outputs.at("loss")}, {{io.inputs.at("x"), x}}, {io.targets.at("train")})[0],
        {(h - 0.25) * (h - 0.25)}, 1e-12));
    EXPECT_TRUE(near(session.get(loaded.variables("w")[0]), {w}, 1e-12));
  }
}

}  // namespace
