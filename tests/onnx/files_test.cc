// Files that cannot be imported, external data, and the programs.
#include <onnx/onnx_pb.h>

#include <filesystem>

#include "tests/onnx/onnx_text.h"
#include "tests/programs.h"

namespace {

namespace fs = std::filesystem;

constexpr const char* kScale =
    "(float[N, 2] x) => (float[N, 2] y) <float[2] w = {2.0, 3.0}> { y = Mul(x, w) }";

testing::AssertionResult is_refused(const std::string& path,
                                    std::initializer_list<std::string> parts) {
  fr::Graph g;
  return fails_with([&] { fr::import_onnx(g, path); }, parts);
}

TEST(OnnxFiles, OneErrorListsAllThatIsMissing) {
  const OnnxFile file(R"((float[2] x, uint16[2] odd, bool b) => (float[2] y) {
      first = Det(x)  unused = Unique(x)  wide = Cast<to = 1>(odd)  second = Relu<slope = 2>(wide)
      y = If<then_branch = a () => (float[2] f) { f = own.Magic(first) },
             else_branch = b () => (float[2] f) { f = Det(second) }>(b) })");
  EXPECT_TRUE(is_refused(
      file.path,
      {"model.onnx",
       R"(Det ("f", "first"); Relu with the attribute slope ("second"); own::Magic ("f"); )",
       R"(UINT16 is not supported ("odd"))"}));
  EXPECT_TRUE(
      is_refused(OnnxFile("(float[2] x) => (float[3] y) <float[3] w = {}> { y = Add(x, w) }").path,
                 {R"(Add "y")", "[2]", "[3]"}));
}

TEST(OnnxFiles, DamageAndBombsAreRefused) {
  const OnnxFile file(kScale);
  const std::string whole = contents_of(file.path);
  for (std::size_t size = 0; size + 1 < whole.size(); size += 7)
    EXPECT_TRUE(is_refused(file.folder.write("cut.onnx", whole.substr(0, size)), {"cut.onnx"}))
        << size;
  fs::resize_file(file.path, std::uintmax_t{3} << 30U);
  EXPECT_TRUE(is_refused(file.path, {"over 2 GiB"}));
  const auto enlarge = [](onnx::ModelProto& model) {
    model.mutable_graph()->mutable_initializer(0)->set_dims(0, std::int64_t{1} << 40);
  };
  EXPECT_TRUE(is_refused(OnnxFile(kScale, 18, enlarge).path, {"\"w\"", "do not fit"}));

  std::string text = "(float[2] x) => (float[2] y) { y = own.F0(x) }";
  const auto function = [](int i, int next) {
    const std::string call = "own.F" + std::to_string(next);
    return "<domain: \"own\"> F" + std::to_string(i) + " (x) => (y) { h = " + call +
           "(x)  y = " + call + "(h) }";
  };
  EXPECT_TRUE(is_refused(OnnxFile(text + function(0, 0)).path, {"call themselves"}));
  for (int i = 0; i < 40; ++i) text += function(i, i + 1);
  EXPECT_TRUE(is_refused(OnnxFile(text + "<domain: \"own\"> F40 (x) => (y) { y = Relu(x) }").path,
                         {"over 250000 nodes"}));
}

TEST(OnnxFiles, ExternalDataComesOnlyFromTheModelsFolder) {
  const std::array<float, 3> values{9, 5, 7};
  const std::string bytes(reinterpret_cast<const char*>(values.data()), sizeof(values));
  const TemporaryFolder elsewhere;
  const std::string secret = elsewhere.write("secret", bytes);
  const auto with_data = [&](const std::string& location, const std::string& offset) {
    return [=](onnx::ModelProto& model) {
      onnx::TensorProto& tensor = *model.mutable_graph()->mutable_initializer(0);
      tensor.clear_float_data();
      tensor.set_data_location(onnx::TensorProto::EXTERNAL);
      for (const auto& [key, value] : {std::pair("location", location), {"offset", offset}}) {
        auto& entry = *tensor.add_external_data();
        entry.set_key(key);
        entry.set_value(value);
      }
    };
  };
  const OnnxFile file(kScale, 18, with_data("weights", "4"));
  EXPECT_TRUE(is_refused(file.path, {"\"weights\"", "No such file"}));
  fs::create_symlink(secret, file.folder.path() + "/weights");
  EXPECT_TRUE(is_refused(file.path, {"outside the model's folder"}));
  fs::remove(file.folder.path() + "/weights");
  file.folder.write("weights", bytes.substr(1));
  EXPECT_TRUE(is_refused(file.path, {"cut short"}));
  file.folder.write("weights", bytes);
  EXPECT_TRUE(near(Imported(file).run({fr::Tensor({1.F, 2.F}, {1, 2})})[0], {5, 14}));
  const std::string beside = "../" + fs::path(elsewhere.path()).filename().string() + "/secret";
  for (const std::string& location : {secret, beside, "a/../" + beside})
    EXPECT_TRUE(is_refused(OnnxFile(kScale, 18, with_data(location, "0")).path,
                           {"outside the model's folder"}));
}

TEST(FreshetCommand, InspectsRunsTimesAndConverts) {
  const OnnxFile file(R"((float[N, 2] x, int64[1] axes) => (float[N] y) <float[2] w = {2.0, 3.0}> {
      p = Mul(x, w)  y = ReduceSum<keepdims = 0>(p, axes) })",
                      18, [](onnx::ModelProto& model) {
                        model.mutable_graph()->mutable_node(1)->set_output(0, "../sums/y");
                        model.mutable_graph()->mutable_output(0)->set_name("../sums/y");
                      });
  const std::string at = file.folder.path() + "/";
  fr::data::write_npy(at + "x.npy", fr::Tensor({1.0, 2.0, 3.0, 4.0}, {2, 2}));
  fr::data::write_npy(at + "axes.npy", std::vector{1});
  const std::string x = " --input x=" + at + "x.npy";
  const std::string axes = " --input axes=" + at + "axes.npy";
  const Outcome shown = run("freshet inspect " + file.path + axes);
  EXPECT_TRUE(shown.status == 0 && shown.has("x  f32[N, 2]") && shown.has("ReduceSum  1"))
      << shown.output;
  EXPECT_TRUE(refuses("freshet convert " + file.path + " " + at + "a.freshet",
                      {"\"axes\"", "must be constant"}));
  ASSERT_EQ(run("freshet convert " + file.path + " " + at + "a.freshet" + axes).status, 0);
  ASSERT_EQ(run("freshet convert " + at + "a.freshet " + at + "b.onnx").status, 0);
  for (const std::string& model : {file.path + axes, at + "a.freshet", at + "b.onnx"}) {
    fs::remove_all(at + "out");
    EXPECT_EQ(run("freshet run " + model + x + " --output-dir " + at + "out").status, 0);
    EXPECT_TRUE(near(fr::data::read_npy(at + "out/__/sums/y.npy"), {8, 18}));
  }
  const Outcome timed = run("freshet bench " + at + "b.onnx --shape x=5,2 --seconds 0.01");
  EXPECT_TRUE(timed.has("f32[5, 2]") && timed.number_after("median ") > 0) << timed.output;
  EXPECT_TRUE(refuses("freshet run " + file.path + axes, {"--input x="}));
  EXPECT_TRUE(
      refuses("freshet run " + file.path + " --input z=a.npy", {"no input \"z\"", "x, axes"}));
  EXPECT_TRUE(
      refuses("freshet run " + file.path + " --input x=" + at + "axes.npy", {"f32[N, 2]", "[1]"}));
}

TEST(TrainInception, FineTunesAnOnnxClassifierWhateverItsBatch) {
  const TemporaryFolder folder;
  const std::string photos = write_photos(folder, "photos", {"red", "green", "blue"});
  const std::string tuned = folder.path() + "/tuned.onnx";
  for (const auto& [batch, size] : {std::pair("N", "-1"), {"2", "2"}}) {
    const OnnxFile file(std::string("(float[") + batch +
                            R"(, 3, 8, 8] pixels) => (float[N, 7] scores)
        <float[6, 3, 3, 3] conv = {}, float[6, 7] fc = {}, float[7] bias = {}, int64[3] lines = {)" +
                            size + R"(, 6, 36}> {
          a = Conv(pixels, conv)  b = Reshape(a, lines)  c = Tanh(b)  d = ReduceMean<axes = [2], keepdims = 0>(c)
          e = MatMul(d, fc)  f = Add(bias, e)  scores = Softmax(f) })",
                        13);
    const std::string common =
        "train_inception --onnx " + file.path + " --checkpoint-dir " + file.folder.path() + "/run";
    const Outcome trained =
        run(common + " --batch-size 9 --steps 40 --data " + photos + " --export " + tuned);
    ASSERT_TRUE(trained.has("test accuracy: 1.0000")) << trained.output;
    const Outcome named = run(common + " --predict " + photos + "/red/3.jpg");
    EXPECT_LT(named.output.find("  red\n"), named.output.find("  blue\n")) << named.output;

    // The result takes the old model's input. Its classes are in order: blue, green, red.
    fr::Graph g;
    const fr::Interface model = fr::import_onnx(g, tuned);
    const fr::Value colours =
        g.constant(fr::Tensor({1.F, -1.F, -1.F, -1.F, 1.F, -1.F}, {2, 3, 1, 1}));
    const fr::Tensor images = evaluate(fr::broadcast_to(colours, {2, 3, 8, 8}));
    EXPECT_TRUE(near(
        evaluate(fr::argmax(model.outputs.at("scores")), {{model.inputs.at("pixels"), images}}),
        {2, 1}));
  }
}

}  // namespace
