// Cuts a pattern into tiles, the units of work, and shares them among threads.
#pragma once

#include <algorithm>
#include <vector>

#include "attention/api.h"

namespace sf {

constexpr int64_t kTileQueries = 128, kBlockKeys = 256;

// A half-open run of list slots, heads or tiles.
struct Span {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Some queries of one group against some of its keys.
struct Tile {
  Span queries, keys;
  Span group_queries, group_keys;
  int64_t group_first_pair;

  int64_t pair(int64_t query_slot, int64_t key_slot) const {
    return group_first_pair + (query_slot - group_queries.begin) * group_keys.size() + (key_slot - group_keys.begin);
  }
  bool has_all_keys() const { return keys.size() == group_keys.size(); }
};

inline int64_t row_at(const sf_lists& lists, int64_t slot) { return lists.index ? lists.index[slot] : slot; }

// The tiles of all groups that have pairs, by group, then keys, then queries. How a group is cut depends on its own
// size alone. Throws if the pattern points outside its tensors, so that nothing after this needs to check.
std::vector<Tile> make_tiles(const sf_pattern& pattern);

// The tile after number t, or the last one.
inline const Tile& after(const std::vector<Tile>& tiles, int64_t t) {
  return tiles[std::min(static_cast<size_t>(t) + 1, tiles.size() - 1)];
}

// Up to `parts` consecutive runs of tiles that cost about the same; fewer where the work is too small to share.
std::vector<Span> split_evenly(const std::vector<Tile>& tiles, int64_t heads, int64_t parts);

// Calls body(keys) for near-equal blocks of the tile's keys, whose rows of `floats_per_key` stay in cache together.
template <class Body>
void for_key_blocks(const Tile& tile, int64_t floats_per_key, Body&& body) {
  const int64_t most = std::clamp<int64_t>(65536 / std::max<int64_t>(floats_per_key, 1), 64, kBlockKeys);
  const int64_t count = tile.keys.size(), blocks = (count + most - 1) / most;
  const int64_t size = ((count + blocks - 1) / blocks + 15) / 16 * 16;
  for (int64_t begin = tile.keys.begin; begin < tile.keys.end; begin += size) {
    body(Span{begin, std::min(begin + size, tile.keys.end)});
  }
}

// A fixed division of work for passes that add into shared rows, so that sums repeat bit for bit. Heads are divided
// first, because workers on different heads never meet. There may be more workers than threads, which then take them
// as they come free: no sum depends on the thread, and a slow core does not hold up the others.
struct Schedule {
  Schedule(const sf_pattern& pattern, const std::vector<Tile>& tiles, int64_t threads, bool divide_heads);

  int64_t workers() const { return head_parts * static_cast<int64_t>(tile_parts.size()); }
  int64_t tile_part(int64_t worker) const { return worker / head_parts; }
  int64_t head_part(int64_t worker) const { return worker % head_parts; }
  Span tiles_of(int64_t worker) const { return tile_parts[tile_part(worker)]; }
  Span heads_of(int64_t worker) const {
    return {head_part(worker) * heads_per_part, (head_part(worker) + 1) * heads_per_part};
  }

  int64_t threads, head_parts, heads_per_part;
  std::vector<Span> tile_parts;
};

}  // namespace sf
