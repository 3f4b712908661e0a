#include "attention/tiles.h"

#include <numeric>

#include "common/errors.h"

namespace sf {
namespace {

// Long key lists are cut too, so that a few queries can occupy every thread. Each cut costs a partial result per
// query, which kPartialRows bounds.
constexpr int64_t kTileKeys = 2048, kPartialRows = 32768;
constexpr int64_t kLeastSharedCost = 1 << 14, kLeastTurnCost = 1 << 17, kMostTurns = 8;

void check_lists(const sf_lists& lists, int64_t groups) {
  require(groups >= 0 && lists.offsets[0] == 0, "the pattern's offsets must start at 0");
  for (int64_t g = 0; g < groups; ++g) {
    require(lists.offsets[g] <= lists.offsets[g + 1], "the pattern's offsets must never fall");
  }
  const int64_t listed = lists.offsets[groups];
  require(listed <= (lists.index ? lists.index_length : lists.num_rows), "the pattern's offsets are out of range");
  if (!lists.index) return;
  const auto outside = [&](int64_t row) { return row < 0 || row >= lists.num_rows; };
  require(std::none_of(lists.index, lists.index + listed, outside), "the pattern holds an index out of range");
}

Span piece(Span whole, int64_t index, int64_t pieces) {
  return {whole.begin + whole.size() * index / pieces, whole.begin + whole.size() * (index + 1) / pieces};
}

// In units of one pair and head; moving a row costs about as much as several pairs.
int64_t cost(const Tile& tile) {
  return tile.queries.size() * tile.keys.size() + 4 * (tile.queries.size() + tile.keys.size());
}

// Each further worker sets up its own tables, and keeps its own sums of the key rows that it shares with another.
int64_t turns_per_thread(const sf_pattern& pattern, const std::vector<Tile>& tiles, int64_t parts) {
  int64_t total = 0, listed_keys = 0;
  for (const Tile& tile : tiles) total += cost(tile), listed_keys += tile.keys.size();
  if (listed_keys > 3 * pattern.keys.num_rows) return 1;
  return std::clamp<int64_t>(total / parts / kLeastTurnCost, 1, kMostTurns);
}

}  // namespace

std::vector<Tile> make_tiles(const sf_pattern& pattern) {
  check_lists(pattern.queries, pattern.num_groups);
  check_lists(pattern.keys, pattern.num_groups);
  std::vector<Tile> tiles;
  tiles.reserve(static_cast<size_t>(pattern.num_groups));
  int64_t pairs = 0;
  for (int64_t g = 0; g < pattern.num_groups; ++g) {
    const Span queries{pattern.queries.offsets[g], pattern.queries.offsets[g + 1]};
    const Span keys{pattern.keys.offsets[g], pattern.keys.offsets[g + 1]};
    if (queries.size() == 0 || keys.size() == 0 || pattern.num_heads == 0) continue;
    const int64_t query_cuts = (queries.size() + kTileQueries - 1) / kTileQueries;
    const int64_t key_cuts = std::max<int64_t>(1, std::min(keys.size() / kTileKeys, kPartialRows / queries.size()));
    for (int64_t k = 0; k < key_cuts; ++k) {
      for (int64_t q = 0; q < query_cuts; ++q) {
        tiles.push_back({piece(queries, q, query_cuts), piece(keys, k, key_cuts), queries, keys, pairs});
      }
    }
    pairs += queries.size() * keys.size();
  }
  require(pattern.pair_capacity < 0 || pairs <= pattern.pair_capacity,
          "a per-pair tensor has fewer rows than the pattern has pairs");
  return tiles;
}

std::vector<Span> split_evenly(const std::vector<Tile>& tiles, int64_t heads, int64_t parts) {
  int64_t total = 0;
  for (const Tile& tile : tiles) total += cost(tile);
  parts = std::max<int64_t>(1, std::min(parts, total * heads / kLeastSharedCost));
  std::vector<Span> runs{{0, 0}};
  int64_t done = 0;
  for (const Tile& tile : tiles) {
    const int64_t started = static_cast<int64_t>(runs.size());
    const bool full = done + cost(tile) / 2 > total / parts * started;
    if (full && started < parts && runs.back().size() > 0) runs.push_back({runs.back().end, runs.back().end});
    ++runs.back().end;
    done += cost(tile);
  }
  return runs;
}

Schedule::Schedule(const sf_pattern& pattern, const std::vector<Tile>& tiles, int64_t threads, bool divide_heads)
    : threads(threads),
      head_parts(divide_heads && pattern.num_heads > 0 ? std::gcd(pattern.num_heads, threads) : 1),
      heads_per_part(pattern.num_heads / head_parts) {
  const int64_t parts = threads / head_parts;
  tile_parts = split_evenly(tiles, heads_per_part, threads > 1 ? parts * turns_per_thread(pattern, tiles, parts) : 1);
}

}  // namespace sf
