// Fused attention, forward: an online softmax over blocks of keys.
#include <atomic>
#include <memory>

#include "attention/dense_tiles.h"
#include "attention/passes.h"
#include "common/errors.h"
#include "common/parallel.h"

namespace sf {
namespace {

class ForwardWorker {
 public:
  ForwardWorker(const sf_attention& problem, const sf_rows& out, Tables& tables)
      : problem_(problem),
        out_(out),
        heads_{0, problem.pattern.num_heads},
        tables_(tables),
        q_(heads_, problem.q.width),
        k_(heads_, problem.k.width),
        v_(heads_, problem.v.width) {}

  void run(const Tile& tile, const Tile& next, RunningSoftmax& softmax) {
    pairs_.ahead.list(problem_, next, heads_, {&problem_.q, &out_}, {&problem_.k, &problem_.v},
                      2 * heads_.size() * tile.queries.size());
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
      pairs_.for_vecs([&](int64_t, int64_t at) {
        (Vec::load(weights + at) * Vec::load(factors + at)).store(weights + at);
      });
    }
    const auto add_values = problem_.num_bins ? sum_over_keys<true> : sum_over_keys<false>;
    for (int64_t plane = 0; plane < v_.head(head).count; ++plane) {
      const auto of = [&](auto& planes) { return planes.head(head).plane(plane); };
      add_values(pairs_, weights, of(v_), of(tables_), of(softmax.values));
    }
  }

  const sf_attention& problem_;
  const sf_rows& out_;
  Span heads_;
  Tables& tables_;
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
  Tables tables(problem, {0, pattern.num_heads});
  std::vector<std::unique_ptr<RunningSoftmax>> partials(tiles.size());

  // No sum crosses tiles here, so threads may take them as they come free.
  const std::vector<Span> runs = split_evenly(tiles, pattern.num_heads, 16 * threads);
  std::atomic<size_t> next_run{0};
  parallel_workers(std::min(threads, static_cast<int64_t>(runs.size())), [&](int64_t) {
    ForwardWorker worker(problem, out, tables);
    DenseForward dense(problem);
    RunningSoftmax softmax(pattern.num_heads, out.width);
    for (size_t run; (run = next_run++) < runs.size();) {
      for (int64_t t = runs[run].begin; t < runs[run].end; ++t) {
        softmax.reset(tiles[t].queries.size());
        is_dense(problem, tiles[t]) ? dense.run(tiles[t], softmax) : worker.run(tiles[t], after(tiles, t), softmax);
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
    sf::require(problem->num_bins <= 1 << 20, "position tables may have at most 2^20 bins");
    sf::forward(*problem, *out, lse, threads);
  });
}
