// NPY files, and CSV files as people save them.
#include <malloc.h>

#include "tests/support.h"

namespace {

using fr::data::Table;

std::string npy(const std::string& header, const std::string& data) {
  return std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' + header + data;
}

TEST(Npy, ReadsEitherByteOrderAndEitherLayout) {
  const TemporaryFolder folder;
  const auto read = [&](const std::string& contents) {
    return fr::data::read_npy(folder.write("a.npy", contents));
  };
  const fr::Tensor by_column =
      read(npy("{'descr': '|i1', 'fortran_order': True, 'shape': (2, 3), }\n", "\1\4\2\5\3\xfa"));
  EXPECT_EQ(by_column.shape(), fr::Shape({2, 3}));
  EXPECT_TRUE(near(by_column, {1, 2, 3, 4, 5, -6}, 0));
  const std::string big =
      npy("{'shape': (), 'descr': '>f4', 'fortran_order': False}", std::string("\x3f\xc0\0\0", 4));
  EXPECT_TRUE(near(read(gzipped(big)), {1.5}, 0));
  const auto of = [](const std::string& type, const std::string& shape) {
    return npy("{'descr': " + type + ", 'fortran_order': False, 'shape': " + shape + "}", "abcd");
  };
  EXPECT_TRUE(near(read(of("'<u2'", "(2,)")), {0x6261, 0x6463}, 0));
  for (const auto& [contents, cause] : std::vector<std::pair<std::string, std::string>>{
           {"PK\3\4abcd", ".npz"},
           {of("'|O'", "(1,)"), "'|O'"},
           {of("[('a', '<i4')]", "(1,)"), "records"},
           {of("'<f4'", "(100000000000,)"), "cut short"},
           {of("'|u1'", "(3,)"), "more data"},
           {of("'|u1'", "(-4,)"), "tuple of sizes"},
           {of("'|u1'", "(4,), 'shape': (2, 2)"), "'shape' twice"},
           {of("'|u1'", "(4"), "tuple of sizes"}})
    EXPECT_TRUE(fails_with([&] { read(contents); }, {"a.npy", cause}));
}

class Csv : public testing::Test {
 protected:
  Table table(const std::string& contents, const fr::data::CsvOptions& options = {}) const {
    return Table(folder.write("a.csv", contents), options);
  }

  TemporaryFolder folder;
};

TEST_F(Csv, ReadsAlikeHoweverItWasSaved) {
  for (const std::string contents :
       {"size,cost,kind\n1.5,1200,a b\n-2,3.25,c\n",
        "\ufeffsize,cost,kind\r\n1.5,1200,a b\r\n-2,3.25,c",
        "size;cost;kind\n1,5;1.200;a b\n-2;3,25;c\n",
        "sep=;\nsize;cost;kind;\n1,5;1 200;a b;\n\u22122;3,25;c;\n",
        "\"size\",\"cost\",\"kind\"\n\"1.5\",\"1,200\",\"a b\"\n\"-2\",\"3.25\",\"c\"\n",
        "size,cost,kind\n\"1,5\",1200,a b\n-2,\"3,25\",c\n",
        "size\tcost\tkind\n\n 1.5 \t1.2e3\ta b\n\t\t\n-2\t+3.25\t c\n\n",
        "Sales, all\nAs of,2024-01-02\n\nsize, cost, kind\n1.5, 1200, \"a b\"\n-2, 3.25, c\n",
        "Sales;;\n;;\nsize;cost;kind\n1.5;1200;a b\n-2;3.25;c\n;;\n"}) {
    SCOPED_TRACE(contents);
    const Table read = table(contents);
    EXPECT_EQ(read.columns(), (std::vector<std::string>{"size", "cost", "kind"}));
    EXPECT_TRUE(near(read.numbers({"cost", "size"}), {1200, 1.5, 3.25, -2}, 0));
    EXPECT_EQ(read.classes("kind").names, (std::vector<std::string>{"a b", "c"}));
  }
}

TEST_F(Csv, TakesQuotedTextAndTablesWithNoHeader) {
  EXPECT_EQ(table("a,b\n1,\"x,\"\"y\"\"\nz\"\n").texts("b")[0], "x,\"y\"\nz");
  const Table plain = table("5.1,10,setosa\n4.9,9,virginica\n4.7,10.0,setosa\n");
  EXPECT_TRUE(near(plain.numbers({"1"}, fr::f64), {5.1, 4.9, 4.7}, 0));
  EXPECT_TRUE(near(plain.classes("2").labels, {1, 0, 1}, 0));
  EXPECT_EQ(table("town,2023,2024\n1,5,6\n").columns()[1], "2023");
}

TEST_F(Csv, SaysWhereAndWhyWhenItCannotBeSure) {
  for (const auto& [contents, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "no rows"},
           {"a,b\n", "a header and no rows"},
           {"a;b\n1,234;2\n", "line 2, column \"a\": \"1,234\" may have a decimal mark"},
           {"a;b\n1;2\n1.234;2\n", "line 3, column \"a\": \"1.234\" may have"},
           {"a;b\n1,5;2\n1.5;2\n", "line 3, column \"a\": \"1.5\" has another decimal mark"},
           {"a,b\n1,2\n3,4\n1,5,2\n", "line 4 has 3 cells"},
           {"a,b\n1,\"x\ny\"\n,2\n", "line 4, column \"a\": \"\" is no value"},
           {"a,b\n5%,1\n", "\"5%\" is not a number"},
           {"a,b\n1e39,1\n", "too large"},
           {"a,b\n1,\"2\n3,4\n", "opens on line 2"},
           {"a,b\n1,2\na,b\n3,4\n", "line 3 repeats the header"},
           {"b,a\nx,2\nTotal,2\n", "line 3 looks like a row of totals"},
           {"0,1,2\n5,6,7\n", "may be a header"},
           {"a,a\n1,2\n", "2 columns called \"a\""},
           {"a,b\n1,\xe9\n", "line 2 is not valid UTF-8"}})
    EXPECT_TRUE(fails_with([&] { table(contents).numbers({"a"}); }, {"a.csv", cause}));
  EXPECT_TRUE(
      fails_with([&] { table("a,b\n1,Yes\n2,yes\n").classes("b"); }, {"line 3", "only in case"}));
  EXPECT_TRUE(
      fails_with([&] { table("a,b\n1,x y\n2,x\u00a0y\n").classes("b"); }, {"kind of space"}));
  EXPECT_TRUE(near(table("a;b\n1,234;NA\nsum;1\n", {.decimal = ',', .skip_last = 1, .missing = -1})
                       .numbers({"a", "b"}, fr::f64),
                   {1.234, -1}, 0));
}

TEST_F(Csv, AHeaderIsNeverARowNorARowAHeader) {
  for (const auto& [contents, rows] :
       std::vector<std::pair<std::string, int>>{{"0,1,2,label\n5,6,7,cat\n8,9,1,dog\n", 2},
                                                {"0,1,2,label\n5,6,7,0\n8,9,1,1\n", 2},
                                                {",0,1,2\n0,5,6,7\n", 1},
                                                {"0,1,2,cat\n5,6,7,dog\n8,9,1,cat\n", 3},
                                                {"2024-01-02,rain\n2024-01-03,rain\n", 2},
                                                {"name,town\nAda,London\n", 1},
                                                {"0,1\n1,0\n", 2},
                                                {"β1,β2\n5,6\n", 1},
                                                {"0-10,10-20\n5,6\n", 1},
                                                {"shop,2024-01\nnorth,6\n", 1},
                                                {",0\n0,0.5\n1,0.7\n", 2},
                                                {"id,text\n1,\"Nice.\nWell, mostly\"\n", 1},
                                                {"mark,n\naverage,1\ngood,2\naverage,3\n", 3},
                                                {"1,a|b\n2,c|d\n", 2},
                                                {"1,5;2,5\n3,5;4,5\n", 2}})
    EXPECT_EQ(table(contents).rows(), rows) << contents;
  for (const std::string contents :
       {"2023,2024,region\n5,6,north\n7,8,south\n", "0,1\n0.5,0.25\n", "cat,yes\ndog,no\ncow,yes\n",
        "1.2x,9,4,7\n1,2,3,4\n", "?,?,cat\n1,2,dog\n", "inf,dog\n1,dog\n",
        "#DIV/0!,3.5,0\n4.9,3.0,0\n6.2,2.9,1\n", "land,2000,2005\nChad,8,10\nPeru,26,28\n",
        "400,410\n.1,.2\n.3,.4\n.5,.6\n.7,.8\n", "0\n.1\n.2\n.3\n.4\n", "a1.png,cat\na2.png,dog\n"})
    EXPECT_TRUE(fails_with([&] { table(contents); }, {"line 1 may be a header", "option header"}))
        << contents;
}

TEST_F(Csv, NoRowIsEverDropped) {
  using Texts = std::vector<std::string>;
  EXPECT_EQ(table("text\tn\n\"Stop, he said\t1\nthen\t2\n\"Go\" she said\t3\n\"a\"\"b\"\t4\n")
                .texts("text"),
            (Texts{"\"Stop, he said", "then", "\"Go\" she said", "a\"b"}));
  for (const std::string contents : {"a\tb\n\"x\t1\ny\t2\nz\"\t3\n", "a,b\n\"x,1\ny,2\nz\",3\n"}) {
    EXPECT_TRUE(fails_with([&] { table(contents); }, {"quote on line 2", "option quotes"}));
    EXPECT_EQ(table(contents, {.quotes = false}).texts("a"), (Texts{"\"x", "y", "z\""}));
    EXPECT_EQ(table(contents, {.quotes = true}).rows(), 1);
  }
  EXPECT_TRUE(fails_with([&] { table("a\n1\n\n3\n"); }, {"line 3 is empty"}));
  EXPECT_TRUE(near(table("a\n1\n\"\"\n\n3\n", {.missing = -1}).numbers({"a"}), {1, -1, -1, 3}));
  EXPECT_TRUE(near(table("a,b\n1,2\n,\n\n3,4\n", {.missing = -1}).numbers({"a"}), {1, -1, 3}));
  for (const std::string contents : {"name,,\nAda,x,y\nBob,z,w\n", "Ada,,\nBob,9,2\nCy,3,4\n"})
    EXPECT_TRUE(fails_with([&] { table(contents); }, {"line 1", "skip_lines"})) << contents;
}

TEST_F(Csv, NoColumnChangesHowAnotherIsRead) {
  EXPECT_TRUE(near(table("a,b\n1.234,\"2,5\"\n").numbers({"a", "b"}), {1.234, 2.5}));
  for (const std::string other : {"2,5", "2.5", "2"})
    EXPECT_TRUE(fails_with([&] { table("a;b\n1.234;" + other + "\n").numbers({"a"}); },
                           {"option decimal"}));
}

TEST_F(Csv, ClassesAreOneOnlyIfTheyAreSpeltAlike) {
  using Names = std::vector<std::string>;
  const fr::data::Classes accents = table("k\ncaf\u00e9\ncafe\u0301\nthe\u0301\n").classes("k");
  EXPECT_EQ(accents.names, (Names{"caf\u00e9", "th\u00e9"}));
  EXPECT_TRUE(near(accents.labels, {0, 0, 1}));
  EXPECT_EQ(table("k\n9007199254740993\n9007199254740992\n").classes("k").names.size(), 2);
  for (const auto& [contents, names] : std::vector<std::pair<std::string, Names>>{
           {"k\n1.10\n1.1\n1.2\n", {"1.1", "1.10", "1.2"}},
           {"k\n1\n01\n", {"01", "1"}},
           {"k\n\u00c9t\u00e9\n\u00e9t\u00e9\n", {"\u00c9t\u00e9", "\u00e9t\u00e9"}},
           {"k\nEU\nNA\n", {"EU", "NA"}}}) {
    EXPECT_TRUE(fails_with([&, &text = contents] { table(text).classes("k"); },
                           {"line 3", "exact_classes"}));
    EXPECT_EQ(table(contents, {.exact_classes = true}).classes("k").names, names);
  }
}

TEST_F(Csv, AColumnIsFoundWhateverItsCaseUnlessTwoDifferOnlyInThat) {
  const Table read = table("SIZE,Caf\u00c9,x,X,Xy,xY\n1,2,3,4,5,6\n");
  EXPECT_TRUE(near(read.numbers({"size", "cafe\u0301", "x", "X"}), {1, 2, 3, 4}));
  EXPECT_EQ(read.index_of("Size"), 0);
  EXPECT_TRUE(fails_with([&] { read.texts("xy"); }, {"2 columns called"}));
}

TEST_F(Csv, TakesLittleMoreMemoryThanItsText) {
  std::string row;
  for (int column = 0; column < 785; ++column) row += std::to_string(column * 7 % 256) + ",";
  std::string text;
  for (int i = 0; i < 2000; ++i) text += row + "\n";
  const auto heap = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  const std::size_t before = heap();
  const Table read = table(text);
  EXPECT_LT(heap() - before, text.size() * 3 / 2);
  EXPECT_EQ(read.numbers(read.columns()).shape(), fr::Shape({2000, 785}));
}

TEST_F(Csv, MisuseIsAnError) {
  EXPECT_TRUE(fails_with([&] { table("a\n1\n", {.skip_last = -1}); }, {"cannot be negative"}));
  EXPECT_TRUE(fails_with([&] { table("a\n1\n", {.delimiter = '\xa7'}); }, {"must be ASCII"}));
  EXPECT_TRUE(fails_with([&] { table("sep=\"\na\n1\n"); }, {"neither a quote"}));
  std::vector moved{table("a\n1\n")};
  const Table taken = std::move(moved[0]);
  EXPECT_TRUE(near(taken.numbers({"a"}), {1}));
  EXPECT_TRUE(fails_with([&] { moved[0].numbers({}); }, {"moved from"}));
}

}  // namespace
