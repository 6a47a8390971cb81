// Ten times the data must take about ten times the instructions to load, and not a hundred.
#include <filesystem>

#include "tests/image_files.h"
#include "tests/instructions.h"

namespace {

namespace fs = std::filesystem;
using fr::data::Dataset;
using fr::data::ImageFolder;
using fr::data::Table;
using Work = std::function<void()>;

std::string joined(int count, const std::function<std::string(const std::string& number)>& part) {
  std::string text;
  for (int i = 0; i < count; ++i) text += part(std::to_string(1'000'000 + i));
  return text;
}

class CpuDataScaling : public testing::Test {
 protected:
  /// `prepare(size)` gives the work to count.
  static void expect_linear(int size, const std::function<Work(int)>& prepare) {
    const std::vector<double> counts = instructions_of([&](const Count& count) {
      const std::array works{prepare(size), prepare(10 * size)};
      works[0]();  // for what is done only once in a process
      for (const Work& work : works) count(work);
    });
    if (counts.empty()) return;
    std::printf("%.1f times\n", counts.at(1) / counts[0]);
    EXPECT_LT(counts[1] / counts[0], 15);
  }

  std::string new_path() { return folder.path() + "/" + std::to_string(++files); }
  std::string file(const std::string& contents) {
    return folder.write(std::to_string(++files), contents);
  }

  /// Links are much faster to make than files.
  std::string photos(int classes, int each) {
    const std::string photo = file(png_file(1, 1, "rgb"));
    const fs::path root = new_path();
    for (int i = 0; i < classes * each; ++i) {
      const fs::path label = root / std::to_string(1'000'000 + (i / each));
      if (i % each == 0) fs::create_directories(label);
      fs::create_hard_link(photo, label / (std::to_string(i) + ".png"));
    }
    return root;
  }

  TemporaryFolder folder;
  int files = 0;
};

TEST_F(CpuDataScaling, CsvRows) {
  expect_linear(3000, [&](int size) {
    return [path = file("a,b\n" + joined(size, [](auto n) { return "1.5,\"" + n + "\"\n"; }))] {
      Table(path).numbers({"a", "b"}, fr::f64);
    };
  });
}

TEST_F(CpuDataScaling, CsvColumnsTogetherAndOneByOne) {
  expect_linear(400, [&](int size) {
    const std::string header = joined(size, [](auto n) { return "c" + n + ","; });
    return [path = file(header + "\n" + joined(size, [](auto) { return "1,"; }))] {
      const Table table(path);
      table.numbers(table.columns());
      for (const std::string& column : table.columns()) table.numbers({column});
    };
  });
}

TEST_F(CpuDataScaling, CsvLabels) {
  expect_linear(2000, [&](int size) {
    return [path = file("a\n" + joined(size, [](auto n) { return "kind " + n + "\n"; }))] {
      Table(path).classes("a");
    };
  });
}

TEST_F(CpuDataScaling, NpyByColumn) {
  expect_linear(1000, [&](int size) {
    const std::string header =
        "{'descr':'>i2','fortran_order':True,'shape':(100," + std::to_string(size) + ")}";
    return [path = file(std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' +
                        header + std::string(std::size_t{200} * size, 'x'))] {
      fr::data::read_npy(path);
    };
  });
}

TEST_F(CpuDataScaling, GzippedIdx) {
  expect_linear(20'000, [&](int size) {
    const std::string data = joined(size, [](auto n) { return n; });
    return [path = file(gzipped(idx_file(8, {static_cast<unsigned>(size), 7}, data)))] {
      fr::data::read_idx(path);
    };
  });
}

TEST_F(CpuDataScaling, Text) {
  expect_linear(10'000, [&](int size) {
    return [path = file(joined(size, [](auto n) { return n + "é\r\n"; }))] {
      fr::data::read_text(path);
    };
  });
}

TEST_F(CpuDataScaling, Safetensors) {
  expect_linear(1000, [&](int size) {
    fr::TensorFile tensors;
    for (int i = 0; i < size; ++i) tensors.tensors[std::to_string(i)] = i;
    const std::string path = new_path();
    fr::write_safetensors(path, tensors);
    return [path] { fr::read_safetensors(path); };
  });
}

TEST_F(CpuDataScaling, Checkpoints) {
  expect_linear(500, [&](int size) {
    fr::Graph g;
    for (int i = 0; i < size; ++i) g.variable("v" + std::to_string(i), {2}, 1.0F);
    const auto session = std::make_shared<fr::Session>(g, fr::SessionOptions{.threads = 1});
    return [session, path = new_path()] {
      fr::save_checkpoint(*session, path);
      fr::load_checkpoint(*session, path);
    };
  });
}

TEST_F(CpuDataScaling, JpegSegments) {
  expect_linear(20'000, [&](int size) {
    std::string jpeg = jpeg_file(fr::Tensor(fr::u8, {8, 8, 1}));
    jpeg.insert(2, joined(size, [](auto) { return std::string("\xff\xe1\0\2", 4); }));
    return [path = file(jpeg)] { fr::data::read_image(path); };
  });
}

TEST_F(CpuDataScaling, ImageFolderFiles) {
  expect_linear(300, [&](int size) {
    return [root = photos(2, size)] { ImageFolder::scan(root).split(0.5); };
  });
}

TEST_F(CpuDataScaling, ImageFolderClasses) {
  expect_linear(100, [&](int size) {
    // Names without a folder give a search by name more to do, and cost the disk nothing.
    std::vector<std::string> known;
    for (int i = 100 * size; i-- > 0;) known.push_back(std::to_string(1'000'000 + i));
    return [known, root = photos(size, 1)] {
      ImageFolder::scan(root);
      ImageFolder::scan(root, known);
    };
  });
}

TEST_F(CpuDataScaling, ShuffledBatches) {
  expect_linear(500, [&](int size) {
    const Dataset rows = Dataset::from_tensors({noise({size, 4}), noise({size})});
    return [batches = rows.split(0.1).first.shuffle(1).batch(32), size] {
      std::int64_t count = 0;
      for (const fr::data::Iterator next = batches.iterate(); const auto batch = next();)
        count += batch->back().size();
      EXPECT_EQ(count, size / 10 * 9);
    };
  });
}

}  // namespace
