// Grouping rows by grid cell, with a hash table whose size follows the number of occupied cells.
#include <algorithm>
#include <vector>

#include "common/errors.h"
#include "geometry/api.h"

namespace sf {
namespace {

bool same_cell(const int64_t* a, const int64_t* b) { return (a[0] == b[0]) & (a[1] == b[1]) & (a[2] == b[2]); }

// Cells may be the bits of doubles, whose low bits are all zero, so each step folds the high half down.
uint64_t hash_cell(const int64_t* cell) {
  uint64_t hash = 0;
  for (int axis = 0; axis < 3; ++axis) {
    hash ^= static_cast<uint64_t>(cell[axis]);
    hash = (hash ^ (hash >> 32)) * 0x9E3779B97F4A7C15u;
  }
  return hash ^ (hash >> 32);
}

// Open addressing. An entry keeps part of its cell's hash, so that probing and growing rarely look at the cells.
class FirstRows {
 public:
  explicit FirstRows(const int64_t* cells) : cells_(cells), entries_(64) {}

  // The first row that was given with the cell of `row`.
  int64_t find_or_add(int64_t row) {
    const auto hash = static_cast<uint32_t>(hash_cell(cells_ + 3 * row));
    size_t place = hash & (entries_.size() - 1);
    for (; entries_[place].row >= 0; place = (place + 1) & (entries_.size() - 1)) {
      const Entry& entry = entries_[place];
      if (entry.hash == hash && same_cell(cells_ + 3 * int64_t{entry.row}, cells_ + 3 * row)) return entry.row;
    }
    entries_[place] = {hash, static_cast<int32_t>(row)};
    if (2 * ++used_ > entries_.size()) grow();
    return row;
  }

 private:
  struct Entry {
    uint32_t hash = 0;
    int32_t row = -1;
  };

  void grow() {
    std::vector<Entry> larger(4 * entries_.size());
    for (const Entry& entry : entries_) {
      if (entry.row < 0) continue;
      size_t place = entry.hash & (larger.size() - 1);
      while (larger[place].row >= 0) place = (place + 1) & (larger.size() - 1);
      larger[place] = entry;
    }
    entries_.swap(larger);
  }

  const int64_t* cells_;
  std::vector<Entry> entries_;
  size_t used_ = 0;
};

}  // namespace
}  // namespace sf

int sf_label_cells(const int64_t* cells, const int64_t* offsets, int64_t scenes, int64_t* labels, int64_t* first_rows,
                   int64_t* label_count) {
  return sf::guarded([&] {
    sf::require(offsets[scenes] <= INT32_MAX, "too many rows");
    int64_t count = 0;
    for (int64_t scene = 0; scene < scenes; ++scene) {
      sf::FirstRows table(cells);
      for (int64_t row = offsets[scene]; row < offsets[scene + 1]; ++row) {
        const bool repeats = row > offsets[scene] && sf::same_cell(cells + 3 * row, cells + 3 * row - 3);
        const int64_t earlier = repeats ? row - 1 : table.find_or_add(row);
        if (earlier == row) first_rows[count] = row;
        labels[row] = earlier == row ? count++ : labels[earlier];
      }
    }
    *label_count = count;
  });
}

int sf_rows_by_label(const int64_t* labels, int64_t count, const int64_t* offsets, int64_t label_count, int64_t* rows) {
  return sf::guarded([&] {
    std::vector<int64_t> next(offsets, offsets + label_count);
    for (int64_t row = 0; row < count; ++row) rows[next[labels[row]]++] = row;
  });
}

int sf_stratified_keys(const int64_t* small_of_row, const int64_t* small_of_group, const int64_t* dense_offsets,
                       const int64_t* dense_rows, const int64_t* large_of_group, const int64_t* sparse_offsets,
                       const int64_t* sparse_rows, int64_t groups, int64_t* key_offsets, int64_t* key_rows) {
  return sf::guarded([&] {
    int64_t* next = key_rows;
    key_offsets[0] = 0;
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t own = small_of_group[group], around = large_of_group[group];
      next = std::copy(dense_rows + dense_offsets[own], dense_rows + dense_offsets[own + 1], next);
      next = std::copy_if(sparse_rows + sparse_offsets[around], sparse_rows + sparse_offsets[around + 1], next,
                          [&](int64_t row) { return small_of_row[row] != own; });
      key_offsets[group + 1] = next - key_rows;
    }
  });
}
