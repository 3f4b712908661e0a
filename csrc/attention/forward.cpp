// Fused attention, forward: an online softmax over blocks of keys.
#include <atomic>
#include <cmath>
#include <memory>

#include "attention/passes.h"
#include "common/errors.h"
#include "common/parallel.h"

namespace sf {
namespace {

// What to subtract from logits before exp: their maximum, or 0 where all are hidden (-inf - -inf is NaN).
float finite_shift(float largest) { return largest == -kInfinity ? 0.0f : largest; }

// A tile's softmax so far. By head and query: the largest logit, the sum of exp(logit - largest), and the values
// summed with those weights.
class RunningSoftmax {
 public:
  RunningSoftmax(int64_t heads, int64_t width) : heads_(heads), values({0, heads}, width) {}

  void reset(int64_t queries) {
    queries_ = queries;
    largest_.assign(static_cast<size_t>(heads_ * queries), -kInfinity);
    total_.assign(largest_.size(), 0.0f);
    values.reset_to_zeros(queries);
  }

  // Takes in a block's logits and turns them into its weights.
  void absorb(const PairList& pairs, int64_t head, float* logits) {
    const std::vector<PairRow>& rows = pairs.rows();
    float *largest = largest_.data() + head * queries_, *total = total_.data() + head * queries_;
    for (int64_t i = 0; i < queries_; ++i) {
      Vec top = Vec::all(largest[i]);
      for (int64_t p = 0; p < rows[i].count; p += kLanes) top = max(Vec::load(logits + rows[i].at + p), top);
      raise(head, i, sf::largest(top));
    }
    for (int64_t i = 0; i < queries_; ++i) {
      const Vec shift = Vec::all(finite_shift(largest[i]));
      Vec weight_sum = Vec::all(0.0f);
      for (float *at = logits + rows[i].at, *end = at + rows[i].count; at < end; at += kLanes) {
        const Vec weights = exp(Vec::load(at) - shift);
        weights.store(at);
        weight_sum += weights;
      }
      total[i] += sum(weight_sum);
    }
  }

  // Takes in the same queries' softmax over other keys.
  void merge(RunningSoftmax& other) {
    for (int64_t head = 0; head < heads_; ++head) {
      const HeadPlanes mine = values.head(head), theirs = other.values.head(head);
      for (int64_t i = 0, at = head * queries_; i < queries_; ++i, ++at) {
        raise(head, i, other.largest_[at]);
        other.raise(head, i, largest_[at]);
        total_[at] += other.total_[at];
        for (int64_t plane = 0; plane < mine.count; ++plane) {
          add_to(mine.plane(plane) + i * kLanes, Vec::load(theirs.plane(plane) + i * kLanes));
        }
      }
    }
  }

  void write(const sf_lists& lists, Span slots, const sf_rows& out, float* lse) {
    for (int64_t i = 0; i < queries_; ++i) {
      const int64_t row = row_at(lists, slots.begin + i);
      for (int64_t head = 0, at = i; head < heads_; ++head, at += queries_) {
        lse[row * heads_ + head] = finite_shift(largest_[at]) + std::log(total_[at]);
      }
      values.for_vecs(i, out, row, [&](float* packed, float* target, int64_t lanes, int64_t head) {
        const float total = total_[head * queries_ + i];
        (Vec::load(packed) * Vec::all(total == 0.0f ? 0.0f : 1.0f / total)).store(target, lanes);
      });
    }
  }

 private:
  // Lifts a query's largest logit to at least `logit`, rescaling what it has summed.
  SF_INLINE void raise(int64_t head, int64_t i, float logit) {
    const int64_t at = head * queries_ + i;
    if (!(logit > largest_[at])) return;
    if (total_[at] != 0.0f) {
      const float decay = std::exp(largest_[at] - logit);
      total_[at] *= decay;
      const HeadPlanes sums = values.head(head);
      for (int64_t plane = 0; plane < sums.count; ++plane) {
        float* row = sums.plane(plane) + i * kLanes;
        (Vec::load(row) * Vec::all(decay)).store(row);
      }
    }
    largest_[at] = logit;
  }

  int64_t heads_, queries_ = 0;
  std::vector<float> largest_, total_;

 public:
  Planes values;
};

class ForwardWorker {
 public:
  ForwardWorker(const sf_attention& problem, TablePlanes& tables)
      : problem_(problem),
        heads_{0, problem.pattern.num_heads},
        tables_(tables),
        q_(heads_, problem.q.width),
        k_(heads_, problem.k.width),
        v_(heads_, problem.v.width) {}

  void run(const Tile& tile, RunningSoftmax& softmax) {
    softmax.reset(tile.queries.size());
    q_.gather(problem_.q, problem_.pattern.queries, tile.queries, static_cast<float>(problem_.scale));
    for_key_blocks(tile, heads_.size() * (problem_.k.width + problem_.v.width), [&](Span keys) {
      const auto load = [&] {
        k_.gather(problem_.k, problem_.pattern.keys, keys);
        v_.gather(problem_.v, problem_.pattern.keys, keys);
      };
      for_visible_heads(problem_, tile, keys, heads_, pairs_, load, [&](int64_t head) { attend(head, softmax); });
    });
  }

 private:
  void attend(int64_t head, RunningSoftmax& softmax) {
    float* weights = pairs_.fit(weights_);
    compute_logits(problem_, pairs_, head, q_, k_, tables_, weights);
    softmax.absorb(pairs_, head, weights);
    if (problem_.keep_scale != 1.0) {
      float* factors = pairs_.fit(dropout_);
      pairs_.dropout_factors(problem_, head, factors);
      for (const PairRow row : pairs_.rows()) {
        for (int64_t p = row.at; p < row.at + row.count; p += kLanes) {
          (Vec::load(weights + p) * Vec::load(factors + p)).store(weights + p);
        }
      }
    }
    const auto add_values = problem_.num_bins ? sum_over_keys<true> : sum_over_keys<false>;
    add_values(pairs_, weights, v_.head(head), tables_.value.head(head), softmax.values.head(head));
  }

  const sf_attention& problem_;
  Span heads_;
  TablePlanes& tables_;
  Planes q_, k_, v_;
  PairList pairs_;
  Aligned<float> weights_, dropout_;
};

// Queries that are in no tile have no keys.
void write_lonely_queries(const sf_pattern& pattern, const std::vector<Tile>& tiles, const sf_rows& out, float* lse) {
  std::vector<uint8_t> covered(static_cast<size_t>(pattern.queries.num_rows));
  for (const Tile& tile : tiles) {
    for (int64_t slot = tile.queries.begin; slot < tile.queries.end; ++slot) covered[row_at(pattern.queries, slot)] = 1;
  }
  for (int64_t row = 0; row < pattern.queries.num_rows; ++row) {
    for (int64_t head = 0; !covered[row] && head < pattern.num_heads; ++head) {
      lse[row * pattern.num_heads + head] = -kInfinity;
      if (out.width) std::fill_n(head_of(out, row, head), out.width, 0.0f);
    }
  }
}

// Joins, in key order, the tiles that share their queries.
void merge_partials(const sf_pattern& pattern, const std::vector<Tile>& tiles,
                    std::vector<std::unique_ptr<RunningSoftmax>>& partials, const sf_rows& out, float* lse,
                    int64_t threads) {
  std::vector<size_t> firsts;
  for (size_t t = 0; t < tiles.size(); ++t) {
    if (partials[t] && tiles[t].keys.begin == tiles[t].group_keys.begin) firsts.push_back(t);
  }
  parallel_for(static_cast<int64_t>(firsts.size()), 1, threads, [&](int64_t index, int64_t) {
    const size_t first = firsts[index];
    for (size_t t = first + 1; t < tiles.size() && tiles[t].group_first_pair == tiles[first].group_first_pair; ++t) {
      if (tiles[t].queries.begin == tiles[first].queries.begin) partials[first]->merge(*partials[t]);
    }
    partials[first]->write(pattern.queries, tiles[first].queries, out, lse);
  });
}

void forward(const sf_attention& problem, const sf_rows& out, float* lse, int64_t threads) {
  const sf_pattern& pattern = problem.pattern;
  const std::vector<Tile> tiles = make_tiles(pattern);
  TablePlanes tables(problem, problem.tables, {0, pattern.num_heads});
  std::vector<std::unique_ptr<RunningSoftmax>> partials(tiles.size());

  // No sum crosses tiles here, so threads may take them as they come free.
  const std::vector<Span> runs = split_evenly(tiles, pattern.num_heads, 16 * threads);
  std::atomic<size_t> next_run{0};
  parallel_workers(std::min(threads, static_cast<int64_t>(runs.size())), [&](int64_t) {
    ForwardWorker worker(problem, tables);
    RunningSoftmax softmax(pattern.num_heads, out.width);
    for (size_t run; (run = next_run++) < runs.size();) {
      for (int64_t t = runs[run].begin; t < runs[run].end; ++t) {
        worker.run(tiles[t], softmax);
        if (tiles[t].has_all_keys()) {
          softmax.write(pattern.queries, tiles[t].queries, out, lse);
        } else {
          partials[t] = std::make_unique<RunningSoftmax>(softmax);
        }
      }
    }
  });
  merge_partials(pattern, tiles, partials, out, lse, threads);
  write_lonely_queries(pattern, tiles, out, lse);
}

}  // namespace
}  // namespace sf

int sf_attention_forward(const sf_attention* problem, const sf_rows* out, float* lse, int64_t threads) {
  return sf::guarded([&] {
    sf::require(problem->num_bins <= 1 << 24, "position tables may have at most 2^24 bins, the integers of float32");
    sf::forward(*problem, *out, lse, threads);
  });
}
