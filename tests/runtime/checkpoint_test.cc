// Safetensors files and checkpoints.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>

#include <csignal>
#include <filesystem>

#include "tests/support.h"

namespace {

namespace fs = std::filesystem;

std::string safetensors(const std::string& header, const std::string& data) {
  std::string length(8, '\0');
  for (std::size_t i = 0; i < 4; ++i) length[i] = static_cast<char>(header.size() >> (8 * i));
  return length + header + data;
}

TEST(Safetensors, ReadsWhatTheFormatDescribes) {
  const TemporaryFolder folder;
  const fr::TensorFile file = fr::read_safetensors(folder.write(
      "a", safetensors(
               R"({"b":{"dtype":"I16","shape":[2],"data_offsets":[4,8]},"__metadata__":{"k":"é"},)"
               R"("a":{"dtype":"F32","shape":[],"data_offsets":[0,4]},)"
               R"("none":{"dtype":"BF16","shape":[0,3],"data_offsets":[4,4]}}  )",
               std::string("\0\0\xc0\x3f\xfe\xff\1\1", 8))));
  EXPECT_TRUE(near(file.tensors.at("a"), {1.5}, 0));
  EXPECT_TRUE(near(file.tensors.at("b"), {-2, 257}, 0));
  EXPECT_EQ(file.tensors.at("none").shape(), fr::Shape({0, 3}));
  EXPECT_EQ(file.metadata.at("k"), "é");
}

TEST(Safetensors, KeepsEveryDtypeAndName) {
  const TemporaryFolder folder;
  fr::TensorFile file{.metadata = {{"a \"key\"\n", "\\"}}};
  for (const fr::DType dtype :
       {fr::f32, fr::f64, fr::f16, fr::bf16, fr::i32, fr::i64, fr::u8, fr::boolean})
    file.tensors["../\"é\"\n" + std::string(to_string(dtype))] = floats({1, 0, 1}).to(dtype);
  fr::write_safetensors(folder.path() + "/a", file);
  const fr::TensorFile again = fr::read_safetensors(folder.path() + "/a");
  EXPECT_EQ(again.metadata, file.metadata);
  for (const auto& [name, tensor] : file.tensors) {
    EXPECT_EQ(again.tensors.at(name).dtype(), tensor.dtype());
    EXPECT_TRUE(near(again.tensors.at(name), {1, 0, 1}, 0));
  }
  EXPECT_TRUE(
      fails_with([&] { fr::write_safetensors(folder.path() + "/b", {{{"\xff", 1}}}); }, {"UTF-8"}));
}

TEST(Safetensors, RefusesWhatIsWrongWithTheCause) {
  const TemporaryFolder folder;
  const auto one = [](const std::string& fields, std::size_t bytes) {
    return safetensors("{\"a\":{" + fields + "}}", std::string(bytes, '\0'));
  };
  const std::string byte = R"({"dtype":"U8","shape":[1],"data_offsets":[0,1]})";
  for (const auto& [contents, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "cut short"},
           {"PK\3\4 and so on", "pickle"},
           {"<!DOCTYPE html>", "not a safetensors file"},
           {safetensors("[]", ""), "not a JSON object"},
           {safetensors("{\"a\":1}", ""), "its \"a\" is not a JSON object"},
           {safetensors("{\"a\":", ""), "its header is damaged"},
           {safetensors(R"({"__metadata__":{"k":1}})", ""), "\"k\" is not a string"},
           {safetensors(R"({"__metadata__":{"k":"1","k":"2"}})", ""), "\"k\" twice"},
           {one(R"("shape":[1],"shape":[2])", 1), "the tensor \"a\": it has \"shape\" twice"},
           {one(R"("dtype":"U8","data_offsets":[0,1])", 1), "it has no shape"},
           {one(R"("dtype":"U8","shape":[1],"data_offsets":[0])", 1), "two offsets"},
           {one(R"("dtype":"U8","shape":[[1]])", 1), "whole numbers"},
           {one(R"("dtype":"BOOL","shape":[1],"data_offsets":[0,1])", 0) + "\2", "neither 0 nor 1"},
           {safetensors("{\"a\":" + byte + ",\"a\":" + byte + "}", "x"), "twice"},
           {safetensors("{\"a\":" + byte + ",\"b\":" + byte + "}", "x"), "overlaps"},
           {one(R"("dtype":"F32","shape":[2],"data_offsets":[0,4])", 4), "do not fit"},
           {one(R"("dtype":"F32","shape":[-1],"data_offsets":[0,4])", 4), "whole numbers"},
           {one(R"("dtype":"U8","shape":[1000000000000],"data_offsets":[0,1000000000000])", 4),
            "cut short"},
           {one(R"("dtype":"U8","shape":[1],"data_offsets":[0,1])", 2), "too long"},
           {one(R"("dtype":"F8_E4M3","shape":[1],"data_offsets":[0,1])", 1), "F8_E4M3"}}) {
    const std::string path = folder.write("bad", contents);
    EXPECT_TRUE(fails_with([&] { fr::read_safetensors(path); }, {path, cause}));
  }
}

/// Its names are those of the version 1 fixture.
class Checkpoint : public testing::Test {
 protected:
  Checkpoint() {
    const auto precision = fr::mixed_precision(g, fr::f16, {.initial = 4});
    const fr::Value x = fr::as_batch(g.constant(column({1, 3})));
    const fr::Value y = fr::nn::dense(x, 1, {.name = "line", .kernel_initializer = 2.0F});
    const fr::Value normal = fr::nn::batch_norm(x, true, {.name = "norm", .decay = 0.5});
    const fr::Metric mean = fr::metrics::mean(x);
    const fr::Variable carried = g.variable("carried", {2, 1}, 0, {.holding = fr::Holding::split});
    train = fr::group({fr::Adam({.learning_rate = 0.25}).minimize(fr::mean(y) + fr::mean(normal)),
                       mean.update, carried.assign_add(x)});
    draw = fr::random_uniform(g, {3});
  }

  std::map<std::string, Numbers> values(fr::Session& session) const {
    std::map<std::string, Numbers> all;
    for (const fr::Variable& variable : g.variables())
      all[variable.name()] = numbers(session.get(variable));
    return all;
  }

  fr::Graph g;
  fr::Op train;
  fr::Value draw;
  TemporaryFolder folder;
  std::string path = folder.path() + "/a.safetensors";
};
using CpuCheckpoint = Checkpoint;

TEST_F(Checkpoint, LoadsOnAnyNumberOfReplicasWithItsRandomState) {
  fr::Session first(g, {.strategy = replicas(2), .seed = 7});
  first.run({draw}, {}, {train});
  fr::save_checkpoint(first, path, {{{"note", 5}}, {{"key", "text"}}});
  const auto saved = values(first);
  const fr::Tensor next = first.run({draw})[0];
  for (const int count : {0, 1, 3}) {
    fr::Session later(g, {.strategy = count > 0 ? replicas(count) : fr::Strategy()});
    const fr::TensorFile extras = fr::load_checkpoint(later, path);
    EXPECT_EQ(values(later), saved);
    EXPECT_TRUE(near(later.run({draw})[0], numbers(next)));
    EXPECT_EQ(extras.metadata, (std::map<std::string, std::string>{{"key", "text"}}));
    EXPECT_EQ(extras.tensors.size(), 1);
  }
}

TEST_F(CpuCheckpoint, OfVersion1StillOpensAndTrainsOn) {
  fr::Session session(g);
  fr::load_checkpoint(session, FRESHET_SOURCE_DIR "/tests/runtime/fixtures/version1.safetensors");
  // After one step. Adam moves a weight with a steady gradient by its rate.
  for (const int steps : {1, 2}) {
    const auto all = values(session);
    EXPECT_TRUE(near(all.at("line/kernel"), {2 - (0.25 * steps)}));
    EXPECT_TRUE(near(all.at("adam/line/kernel/momentum"), {steps == 1 ? 0.2 : 0.38}));
    EXPECT_TRUE(near(all.at("norm/moving_mean"), {steps == 1 ? 1 : 1.5}));
    EXPECT_TRUE(near(all.at("carried"), {1.0 * steps, 3.0 * steps}));
    EXPECT_TRUE(near(all.at("global_step"), {1.0 * steps}));
    EXPECT_TRUE(near(all.at("loss_scale"), {4}));
    session.run({}, {}, {train});
  }
}

TEST_F(CpuCheckpoint, WithAnyByteChangedOrMissingIsAnErrorAndSetsNothing) {
  fr::Session trained(g);
  trained.run({}, {}, {train});
  fr::save_checkpoint(trained, path);
  const std::string good = contents_of(path);
  fr::Session session(g);
  const auto before = values(session);
  for (std::size_t i = 0; i < good.size(); ++i) {
    std::string changed = good;
    changed[i] = static_cast<char>(changed[i] ^ (1 << (i % 8)));
    for (const std::string& bad : {changed, good.substr(0, i)})
      ASSERT_TRUE(
          fails_with([&] { fr::load_checkpoint(session, folder.write("bad", bad)); }, {"/bad"}))
          << i;
  }
  EXPECT_EQ(values(session), before);
}

TEST_F(Checkpoint, OfAnotherModelIsAnErrorAndSetsNothing) {
  fr::Session session(g);
  fr::save_checkpoint(session, path);
  fr::Graph other;
  const fr::Variable fits = other.variable("line/kernel", {1, 1}, 9.0F);
  other.variable("line/bias", {2}, 0.0F);
  fr::Session different(other);
  EXPECT_TRUE(
      fails_with([&] { fr::load_checkpoint(different, path); }, {"line/bias", "f32[1]", "f32[2]"}));
  EXPECT_TRUE(near(different.get(fits), {9}));
  g.variable("added", {}, 0.0F);
  EXPECT_TRUE(fails_with([&] { fr::load_checkpoint(session, path); }, {"it has no \"added\""}));
}

TEST_F(Checkpoint, AFolderKeepsTheLastAndPassesOverTheDamaged) {
  const fr::Checkpoints checkpoints(folder.path() + "/new", 2);
  fr::Session session(g);
  EXPECT_TRUE(fails_with([&] { checkpoints.restore(session); },
                         {"/new", "no such folder", "may_be_empty"}));
  EXPECT_TRUE(
      fails_with([&] { fr::Checkpoints(folder.path()).restore(session); }, {"no checkpoint"}));
  EXPECT_FALSE(checkpoints.restore(session, {.may_be_empty = true}));
  checkpoints.save(session, 0);
  const std::string own = folder.write("new/notes.txt", "mine");
  const std::string leftover = folder.write("new/step-000000005.safetensors.unfinished-1.0", "");
  for (const int step : {9, 10, 11})
    checkpoints.save(session, step, {.metadata = {{"at", std::to_string(step)}}});
  ASSERT_EQ(checkpoints.paths().size(), 2);
  EXPECT_TRUE(fs::exists(own) && !fs::exists(leftover));
  EXPECT_EQ(checkpoints.restore(session)->metadata.at("at"), "11");
  fs::resize_file(checkpoints.paths()[1], 100);
  EXPECT_EQ(checkpoints.restore(session)->metadata.at("at"), "10");
  fs::resize_file(checkpoints.paths()[0], 100);
  EXPECT_TRUE(fails_with([&] { checkpoints.restore(session); }, {"step-000000010", "cut short"}));
}

TEST_F(Checkpoint, AFolderBelongsToOneRunAndWhatWasSavedLastIsWhatIsRestored) {
  const fr::Checkpoints checkpoints(folder.path(), 2);
  fr::Session first(g);
  fr::Session second(g);
  for (const int step : {100, 200}) checkpoints.save(first, step);
  const std::vector<std::string> paths = checkpoints.paths();
  for (const int step : {10, 200, 300})
    EXPECT_TRUE(fails_with([&] { fr::Checkpoints(folder.path(), 1).save(second, step); },
                           {"from another run"}));
  EXPECT_TRUE(fails_with([&] { checkpoints.save(first, 150); }, {"it has step 200"}));
  EXPECT_EQ(checkpoints.paths(), paths);

  checkpoints.restore(second);
  checkpoints.save(second, 300);
  EXPECT_TRUE(fails_with([&] { checkpoints.save(first, 400); }, {"from another run"}));
  // A damaged one neither hides a new one nor takes a good one's place.
  fs::resize_file(checkpoints.paths()[1], 100);
  checkpoints.restore(second);
  checkpoints.save(second, 250, {.metadata = {{"at", "250"}}});
  EXPECT_EQ(checkpoints.paths(),
            (std::vector{paths[1], folder.path() + "/step-000000250.safetensors"}));
  EXPECT_EQ(checkpoints.read()->metadata.at("at"), "250");
}

TEST_F(Checkpoint, AFolderThatAnotherProcessHoldsCanBeReadAndNotWritten) {
  fr::Session session(g);
  fr::Checkpoints(folder.path()).save(session, 1);
  const int descriptor = open(folder.path().c_str(), O_RDONLY);
  ASSERT_EQ(flock(descriptor, LOCK_EX | LOCK_NB), 0);
  EXPECT_TRUE(fr::Checkpoints(folder.path()).restore(session));
  EXPECT_TRUE(fails_with([&] { fr::Checkpoints(folder.path()).save(session, 2); },
                         {"another run is using it"}));
  close(descriptor);
}

TEST(CpuCheckpoints, OfVersion1With16BitSlotsTrainOnInF32) {
  fr::Graph g;
  const fr::Variable w = g.variable("w", {}, 1, {.dtype = fr::f16});
  const fr::Op step = fr::Adam({.learning_rate = 0.25}).minimize(w * 2);
  fr::Session session(g);
  fr::load_checkpoint(session,
                      FRESHET_SOURCE_DIR "/tests/runtime/fixtures/version1_f16_slots.safetensors");
  EXPECT_TRUE(near(session.get(w), {0.75}, 1e-3));
  session.run({}, {}, {step});
  EXPECT_TRUE(near(session.get(w), {0.5}, 1e-3));
}

TEST_F(Checkpoint, MisuseIsAnError) {
  EXPECT_TRUE(fails_with([] { fr::Checkpoints(""); }, {"the name of a folder"}));
  EXPECT_TRUE(fails_with([&] { fr::Checkpoints(folder.path(), 0); }, {"at least one"}));
  std::vector<fr::Checkpoints> moved{fr::Checkpoints(folder.path())};
  const fr::Checkpoints checkpoints = std::move(moved[0]);
  fr::Session session(g);
  EXPECT_TRUE(fails_with([&] { checkpoints.save(session, -1); }, {"step cannot be -1"}));
  EXPECT_TRUE(fails_with([&] { moved[0].save(session, 1); }, {"moved from"}));
  EXPECT_TRUE(fails_with([&] { moved[0].restore(session); }, {"moved from"}));
  EXPECT_TRUE(fails_with([&] { fr::save_checkpoint(session, folder.path()); }, {"Is a directory"}));
  const auto save = [&] { checkpoints.save(session, 1); };
  const fr::Session taken = std::move(session);
  EXPECT_TRUE(fails_with(save, {"Session has been moved from"}));
}

TEST_F(CpuCheckpoint, ADiskThatFillsGivesAnErrorAndLeavesThePreviousOne) {
  const fr::Checkpoints checkpoints(folder.path(), 1);
  fr::Session session(g);
  checkpoints.save(session, 1);
  const auto saved = values(session);
  session.run({}, {}, {train});
  {
    rlimit before{};
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit small{200, before.rlim_max};
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &small);
    const std::array outcomes{
        fails_with([&] { checkpoints.save(session, 1); }, {"cannot write", "too large"}),
        fails_with([&] { checkpoints.save(session, 2); }, {"step-000000002"})};
    setrlimit(RLIMIT_FSIZE, &before);
    std::signal(SIGXFSZ, handler);
    for (const auto& outcome : outcomes) EXPECT_TRUE(outcome);
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
  checkpoints.restore(session);
  EXPECT_EQ(values(session), saved);
}

TEST(Events, AreRecordsThatTensorBoardDescribes) {
  const TemporaryFolder folder;
  const fr::EventWriter writer(folder.path() + "/logs");
  const std::size_t before = contents_of(writer.path()).size();
  writer.scalar("a/b", 1.5, 300);
  const std::string record = contents_of(writer.path()).substr(before);
  // As TensorFlow writes that event: its length and that length's checksum, then all after the
  // time.
  EXPECT_EQ(record.substr(0, 13), std::string("\x1a\0\0\0\0\0\0\0\x12\x9b\xd8\x2d\x09", 13));
  EXPECT_EQ(record.substr(21, 17),
            std::string("\x10\xac\2\x2a\x0c\x0a\x0a\x0a\3a/b\x15\0\0\xc0\x3f", 17));
  EXPECT_EQ(record.size(), 42);
}

}  // namespace
