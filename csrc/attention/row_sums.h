// Adds many workers' contributions into one tensor, in a fixed order and without atomics.
//
// A row belongs to the first run of tiles that lists it. Its owner writes it in place; other workers keep their share
// aside until finish(). Where neighbouring groups list neighbouring rows, little is ever set aside.
#pragma once

#include <unordered_map>

#include "attention/planes.h"

namespace sf {

class RowSums {
 public:
  // `side` is &Tile::queries or &Tile::keys, and `lists` that side of the pattern.
  RowSums(const sf_rows& target, const sf_lists& lists, Span Tile::*side, const std::vector<Tile>& tiles,
          const Schedule& schedule);

  // Adds scale * planes into the rows listed at `slots`. Workers may call this at the same time.
  void add(int64_t worker, Planes& planes, Span slots, float scale = 1.0f);

  const sf_rows& target() const { return target_; }

  // Zeroes the rows that nobody wrote and adds what was set aside.
  void finish();

 private:
  struct alignas(64) Aside {
    std::unordered_map<int64_t, int64_t> place_of_row;
    std::vector<int64_t> rows;
    std::vector<float> values;  // [rows, the worker's heads, width]
  };

  void add_aside(int64_t worker, Planes& planes, int64_t i, int64_t row, float scale);
  void finish_rows(Span rows);

  sf_rows target_;
  sf_lists lists_;
  const Schedule& schedule_;
  std::vector<int32_t> owner_;    // By row; empty if there is one run of tiles.
  std::vector<uint8_t> written_;  // By head part and row.
  std::vector<Aside> aside_;      // By worker.
};

}  // namespace sf
