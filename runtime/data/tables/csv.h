// The steps from a CSV file's text to its table.
#pragma once

#include <freshet/csv.h>

#include <map>
#include <span>
#include <string_view>

namespace freshet::internal {

/// Cells of text, in little more memory than their characters take.
class Cells {
 public:
  /// For cells of up to that many bytes, with one more for each.
  explicit Cells(std::size_t bytes) : text_(std::make_unique_for_overwrite<char[]>(bytes)) {}

  std::size_t size() const { return size_; }
  /// It has no NUL.
  void push_back(std::string_view cell) {
    if (size_++ % kGroup == 0) starts_.push_back(used_);
    for (const char c : cell) text_[used_++] = c;
    text_[used_++] = '\0';
  }
  std::string_view operator[](std::size_t i) const {
    std::string_view cell = at(text_.get() + starts_[i / kGroup]);
    for (std::size_t before = i % kGroup; before > 0; --before) cell = after(cell);
    return cell;
  }
  /// The cell that follows one of these, which is quicker than finding it by its number.
  static std::string_view after(std::string_view cell) { return at(cell.end() + 1); }

 private:
  /// Only the first cell of each group has its place noted.
  static constexpr std::size_t kGroup = 8;

  /// Most cells are too short to repay a call of strlen.
  static std::string_view at(const char* start) {
    const char* end = start;
    while (*end != '\0') ++end;
    return {start, end};
  }

  std::unique_ptr<char[]> text_;
  std::size_t used_ = 0;
  std::vector<std::size_t> starts_;
  std::size_t size_ = 0;
};

struct Row {
  std::int64_t line;
  /// Its first cell, how many it has, and how many up to the last that is not empty.
  std::size_t first;
  std::uint32_t width;
  std::uint32_t used;
};

struct Grid {
  /// It is empty beyond the row's end.
  std::string_view at(const Row& row, std::size_t column) const {
    return column < row.used ? cells[row.first + column] : std::string_view();
  }

  bool are_equal(const Row& a, const Row& b) const {
    std::size_t same = 0;
    while (same < a.used && at(a, same) == at(b, same)) ++same;
    return same == a.used && same == b.used;
  }

  Cells cells = Cells(0);
  std::vector<Row> rows{};
};

/// Cuts text into rows and cells, blank ones included. It fills in the delimiter.
Grid cut(std::string_view text, data::CsvOptions& options);
/// The commonest of `widths`, and how often it comes.
std::pair<std::size_t, std::size_t> usual_width(const std::vector<std::size_t>& widths);

/// Whether the first of `rows`, which are `width` cells wide, names their columns. Unless it
/// `may_assume` so for a table of nothing but words, it needs evidence. What could be either is an
/// error.
bool has_header(const Grid& grid, std::span<const Row> rows, std::size_t width, bool may_assume);

struct TableState {
  std::string path;
  data::CsvOptions options;
  Grid grid{};
  std::vector<std::string> columns{};
  /// By their folded names.
  std::multimap<std::string, std::size_t> indices{};
};

}  // namespace freshet::internal
