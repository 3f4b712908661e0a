// The steps of attention one by one, with a value per pair and head in between.
#include <cmath>

#include "attention/passes.h"
#include "attention/row_sums.h"
#include "common/errors.h"
#include "common/parallel.h"

namespace sf {
namespace {

// Calls body(value in the block's buffer, value in the [pairs, heads] tensor) for each pair of one head.
template <class Value, class Body>
void for_pair_values(const PairList& pairs, float* buffer, Value* tensor, int64_t head, int64_t heads, Body&& body) {
  for (const PairRow row : pairs.rows()) {
    for (int64_t p = 0; p < row.count; ++p) body(buffer[row.at + p], tensor[(row.first_pair + p) * heads + head]);
  }
}

// sums_j += sum over i of weights(i, j) a_i, in one plane.
void sum_over_queries(const PairList& pairs, const float* weights, const float* a, float* sums) {
  for (const PairRow row : pairs.rows()) {
    const Vec value = Vec::load(a);
    for (int64_t p = 0; p < row.count; ++p) add_to(row_of(sums, row.key[p]), Vec::all(weights[row.at + p]) * value);
    a += kLanes;
  }
}

void pair_scores(const sf_pattern& pattern, const sf_rows& q, const sf_rows& k, float* scores, int64_t threads) {
  const std::vector<Tile> tiles = make_tiles(pattern);
  const int64_t heads = pattern.num_heads;
  const std::vector<Span> runs = split_evenly(tiles, heads, threads);
  parallel_workers(static_cast<int64_t>(runs.size()), [&](int64_t worker) {
    Planes queries({0, heads}, q.width), keys({0, heads}, k.width);
    PairList pairs;
    Aligned<float> buffer;
    for (int64_t t = runs[worker].begin; t < runs[worker].end; ++t) {
      queries.gather(q, pattern.queries, tiles[t].queries);
      for_key_blocks(tiles[t], heads * k.width, [&](Span slots) {
        keys.gather(k, pattern.keys, slots);
        pairs.list_all(tiles[t], slots);
        for (int64_t head = 0; head < heads; ++head) {
          dot_logits<false>(pairs, queries.head(head), keys.head(head), {}, pairs.fit(buffer));
          for_pair_values(pairs, buffer.data(), scores, head, heads, [](float dot, float& score) { score = dot; });
        }
      });
    }
  });
}

void pair_aggregate(const sf_pattern& pattern, const float* weights, const sf_rows& rows, const sf_rows& out,
                    bool to_keys, int64_t threads) {
  const std::vector<Tile> tiles = make_tiles(pattern);
  const Schedule schedule(pattern, tiles, threads, true);
  RowSums sums(out, to_keys ? pattern.keys : pattern.queries, to_keys ? &Tile::keys : &Tile::queries, tiles, schedule);
  parallel_for(schedule.workers(), 1, threads, [&](int64_t worker, int64_t) {
    const Span heads = schedule.heads_of(worker);
    Planes sources(heads, rows.width), targets(heads, rows.width);
    PairList pairs;
    Aligned<float> buffer;
    for (int64_t t = schedule.tiles_of(worker).begin; t < schedule.tiles_of(worker).end; ++t) {
      for_key_blocks(tiles[t], heads.size() * rows.width, [&](Span keys) {
        const Span target_slots = to_keys ? keys : tiles[t].queries;
        sources.gather(rows, to_keys ? pattern.queries : pattern.keys, to_keys ? tiles[t].queries : keys);
        targets.reset_to_zeros(target_slots.size());
        pairs.list_all(tiles[t], keys);
        float* block = pairs.fit(buffer);
        for (int64_t head = heads.begin; head < heads.end; ++head) {
          for_pair_values(pairs, block, weights, head, pattern.num_heads, [](float& to, float from) { to = from; });
          for (int64_t plane = 0; plane < sources.head(head).count; ++plane) {
            float *from = sources.head(head).plane(plane), *to = targets.head(head).plane(plane);
            to_keys ? sum_over_queries(pairs, block, from, to) : sum_over_keys<false>(pairs, block, from, nullptr, to);
          }
        }
        sums.add(worker, targets, target_slots);
      });
    }
  });
  sums.finish();
}

// One query's softmax over `count` pairs for up to 16 heads, which lie in the lanes.
void softmax_lanes(const float* scores, float* weights, int64_t count, int64_t heads, int64_t lanes) {
  // Starting from the lowest finite float keeps -inf - -inf from arising where every score is -inf.
  Vec largest = Vec::all(std::numeric_limits<float>::lowest()), total = Vec::all(0.0f), lost = total;
  for (int64_t p = 0; p < count; ++p) largest = max(Vec::load(scores + p * heads, lanes), largest);
  for (int64_t p = 0; p < count; ++p) {
    const Vec weight = exp(Vec::load(scores + p * heads, lanes) - largest);
    weight.store(weights + p * heads, lanes);
    const Vec term = weight - lost, next = total + term;  // Kahan's sum, since lists may be very long.
    lost = (next - total) - term;
    total = next;
  }
  const Vec inverse = Vec::all(1.0f) / max(Vec::all(1.0f), total);
  for (int64_t p = 0; p < count; ++p) (Vec::load(weights + p * heads, lanes) * inverse).store(weights + p * heads, lanes);
}

void pair_softmax(const sf_pattern& pattern, const float* scores, float* weights, int64_t threads) {
  std::vector<Span> query_pairs;
  for (const Tile& tile : make_tiles(pattern)) {
    if (tile.keys.begin != tile.group_keys.begin) continue;
    for (int64_t slot = tile.queries.begin; slot < tile.queries.end; ++slot) {
      query_pairs.push_back({tile.pair(slot, tile.group_keys.begin), tile.pair(slot, tile.group_keys.end)});
    }
  }
  const int64_t heads = pattern.num_heads, queries = static_cast<int64_t>(query_pairs.size());
  parallel_for(queries, queries / (16 * threads) + 1, threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      for (int64_t head = 0; head < heads; head += kLanes) {
        const int64_t at = query_pairs[i].begin * heads + head;
        softmax_lanes(scores + at, weights + at, query_pairs[i].size(), heads, heads - head);
      }
    }
  });
}

}  // namespace
}  // namespace sf

int sf_pair_scores(const sf_pattern* pattern, const sf_rows* q, const sf_rows* k, float* scores, int64_t threads) {
  return sf::guarded([&] { sf::pair_scores(*pattern, *q, *k, scores, threads); });
}

int sf_pair_aggregate(const sf_pattern* pattern, const float* weights, const sf_rows* rows, const sf_rows* out,
                      int64_t to_keys, int64_t threads) {
  return sf::guarded([&] { sf::pair_aggregate(*pattern, weights, *rows, *out, to_keys != 0, threads); });
}

int sf_pair_softmax(const sf_pattern* pattern, const float* scores, float* weights, int64_t threads) {
  return sf::guarded([&] { sf::pair_softmax(*pattern, scores, weights, threads); });
}
