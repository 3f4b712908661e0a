// Fused attention, backward: weights are recomputed block by block from the saved log-sum-exp.
#include <optional>

#include "attention/dense_tiles.h"
#include "attention/passes.h"
#include "common/errors.h"
#include "common/parallel.h"

namespace sf {
namespace {

// Each of the two passes below reads some tables and adds to their gradients, so that loads and stores overlap. They
// avoid fma, which on Zen 3 holds up a store.

// Adds to one plane of the gradients of v and its table, and writes that plane's share of the weights' gradients.
template <bool kTables>
void through_values(PairList& pairs, const float* weights, const float* grad_out, const float* v, float* grad_v,
                    float* tables, float* grad_weights) {
  const auto products = [=](const auto& queries, const Vec* upstream, int64_t p, Vec* terms) SF_INLINE_LAMBDA {
    const size_t j = queries.key(p);
    const Vec value = Vec::load(row_of(v, j));
    Vec grad_value = Vec::load(row_of(grad_v, j));
    SF_UNROLL for (int r = 0; r < queries.kSize; ++r) {
      const Vec share = Vec::all(weights[queries.at(r, p)]) * upstream[r];
      if constexpr (kTables) {
        const PairBins bins(tables, queries, r, p);
        terms[r] = upstream[r] * bins.plus(kValueTable, value);
        bins.add_gradient(kValueTable, share);
      } else {
        terms[r] = upstream[r] * value;
      }
      grad_value += share;
    }
    grad_value.store(row_of(grad_v, j));
  };
  dot_pairs(pairs, grad_out, grad_weights, products);
}

// Adds to one plane of the gradients of q, k and their tables.
template <bool kTables>
SF_NOINLINE void through_logits(PairList& pairs, const float* grad_logits, const float* q, const float* k,
                                float* grad_q, float* grad_k, float* tables) {
  pairs.for_queries<2>([&](const auto queries) SF_INLINE_LAMBDA {
    constexpr int kSize = decltype(queries)::kSize;
    Vec query[kSize], grad_query[kSize];
    SF_UNROLL for (int r = 0; r < kSize; ++r) {
      query[r] = Vec::load(queries.in(q, r)), grad_query[r] = Vec::load(queries.in(grad_q, r));
    }
    for (int64_t p = 0; p < queries.row.count; ++p) {
      const size_t j = queries.key(p);
      const Vec key = Vec::load(row_of(k, j));
      Vec grad_key = Vec::load(row_of(grad_k, j));
      SF_UNROLL for (int r = 0; r < kSize; ++r) {
        const Vec gradient = Vec::all(grad_logits[queries.at(r, p)]);
        if constexpr (kTables) {
          const PairBins bins(tables, queries, r, p);
          grad_query[r] += gradient * bins.plus(kQueryTable, key);
          bins.add_gradient(kQueryTable, gradient * query[r]);
          grad_key += gradient * bins.plus(kKeyTable, query[r]);
          bins.add_gradient(kKeyTable, gradient * key);
        } else {
          grad_query[r] += gradient * key, grad_key += gradient * query[r];
        }
      }
      grad_key.store(row_of(grad_k, j));
    }
    SF_UNROLL for (int r = 0; r < kSize; ++r) grad_query[r].store(queries.in(grad_q, r));
  });
}

class BackwardWorker {
 public:
  BackwardWorker(const sf_attention& problem, const Upstream& upstream, SharedSums& sums, int64_t worker, Span heads,
                 Tables& tables)
      : problem_(problem),
        upstream_(upstream),
        sums_(sums),
        worker_(worker),
        heads_(heads),
        tables_(tables),
        q_(heads, problem.q.width),
        k_(q_),
        grad_q_(q_),
        grad_k_(q_),
        v_(heads, problem.v.width),
        grad_v_(v_),
        grad_out_(v_),
        terms_(heads) {}

  void run(const Tile& tile, const Tile& next) {
    pairs_.ahead.list(problem_, next, heads_, {&problem_.q, &upstream_.grad_out, &upstream_.out, &sums_.q.target()},
                      {&problem_.k, &problem_.v, &sums_.k.target(), &sums_.v.target()},
                      3 * heads_.size() * tile.queries.size());
    load_queries(tile.queries);
    for_key_blocks(tile, 2 * heads_.size() * (problem_.k.width + problem_.v.width), [&](Span keys) {
      bool loaded = false;
      const auto load = [&] {
        load_keys(keys);
        loaded = true;
      };
      for_visible_heads(problem_, tile, keys, heads_, pairs_, load, [&](int64_t head) {
        problem_.num_bins ? differentiate<true>(head) : differentiate<false>(head);
      });
      if (!loaded) return;
      sums_.k.add(worker_, grad_k_, keys);
      sums_.v.add(worker_, grad_v_, keys);
    });
    sums_.q.add(worker_, grad_q_, tile.queries, static_cast<float>(problem_.scale));
  }

 private:
  void load_queries(Span slots) {
    const sf_lists& lists = problem_.pattern.queries;
    q_.gather(problem_.q, lists, slots, static_cast<float>(problem_.scale));
    grad_out_.gather(upstream_.grad_out, lists, slots);
    grad_q_.reset_to_zeros(slots.size());
    terms_.load(problem_.pattern, upstream_, slots, grad_out_);
  }

  void load_keys(Span slots) {
    k_.gather(problem_.k, problem_.pattern.keys, slots);
    v_.gather(problem_.v, problem_.pattern.keys, slots);
    grad_k_.reset_to_zeros(slots.size());
    grad_v_.reset_to_zeros(slots.size());
  }

  template <bool kTables>
  void differentiate(int64_t head) {
    float *weights = pairs_.fit(weights_), *gradients = pairs_.fit(gradients_);
    float* kept = problem_.keep_scale != 1.0 ? pairs_.fit(kept_) : weights;  // The weights after dropout.
    const float *shifts = terms_.shift(head), *deltas = terms_.delta(head);
    const auto of = [head](auto& planes, int64_t plane) { return planes.head(head).plane(plane); };

    compute_logits(problem_, pairs_, head, q_, k_, tables_, weights);
    if (kept != weights) pairs_.dropout_factors(problem_, head, kept);
    pairs_.for_vecs([=](int64_t i, int64_t at) SF_INLINE_LAMBDA {
      const Vec weight = exp(Vec::load(weights + at) - Vec::all(shifts[i]));
      if (kept != weights) (weight * Vec::load(kept + at)).store(kept + at);
      weight.store(weights + at);
    });
    sum_planes(pairs_, v_.head(head).count, gradients, [&](int64_t p, float* out) {
      through_values<kTables>(pairs_, kept, of(grad_out_, p), of(v_, p), of(grad_v_, p), of(tables_, p), out);
    });
    pairs_.for_vecs([=](int64_t i, int64_t at) SF_INLINE_LAMBDA {
      const Vec from_weight = Vec::load(kept + at) * Vec::load(gradients + at);
      (from_weight - Vec::load(weights + at) * Vec::all(deltas[i])).store(gradients + at);
    });
    if (sums_.bias) pairs_.add_bias_gradient(problem_, head, gradients, sums_.bias);
    for (int64_t p = 0; p < q_.head(head).count; ++p) {
      through_logits<kTables>(pairs_, gradients, of(q_, p), of(k_, p), of(grad_q_, p), of(grad_k_, p), of(tables_, p));
    }
  }

  const sf_attention& problem_;
  const Upstream& upstream_;
  SharedSums& sums_;
  int64_t worker_;
  Span heads_;
  Tables& tables_;
  Planes q_, k_, grad_q_, grad_k_, v_, grad_v_, grad_out_;
  PairList pairs_;
  QueryTerms terms_;
  Aligned<float> weights_, gradients_, kept_;
};

void backward(const sf_attention& problem, const Upstream& upstream, const sf_attention_gradients& gradients,
              int64_t threads) {
  const sf_pattern& pattern = problem.pattern;
  const std::vector<Tile> tiles = make_tiles(pattern);
  const bool heads_share_bias_gradient = gradients.bias && problem.bias_heads == 1;
  const Schedule schedule(pattern, tiles, threads, !heads_share_bias_gradient);
  SharedSums sums{{gradients.q, pattern.queries, &Tile::queries, tiles, schedule},
                  {gradients.k, pattern.keys, &Tile::keys, tiles, schedule},
                  {gradients.v, pattern.keys, &Tile::keys, tiles, schedule},
                  gradients.bias};

  std::vector<std::optional<Tables>> tables(static_cast<size_t>(schedule.workers()));
  parallel_for(schedule.workers(), 1, threads, [&](int64_t w, int64_t) {
    const Span heads = schedule.heads_of(w);
    BackwardWorker worker(problem, upstream, sums, w, heads, tables[w].emplace(problem, heads));
    DenseBackward dense(problem, upstream, sums, w, heads);
    for (int64_t t = schedule.tiles_of(w).begin; t < schedule.tiles_of(w).end; ++t) {
      is_dense(problem, tiles[t]) ? dense.run(tiles[t]) : worker.run(tiles[t], after(tiles, t));
    }
    dense.finish();
  });
  for (RowSums* rows : {&sums.q, &sums.k, &sums.v}) rows->finish();
  parallel_workers(problem.num_bins ? schedule.head_parts : 1, [&](int64_t head_part) {
    for (int64_t w = head_part; w < schedule.workers(); w += schedule.head_parts) {
      tables[w]->add_gradients_to(gradients.tables);
    }
  });
}

}  // namespace
}  // namespace sf

int sf_attention_backward(const sf_attention* problem, const sf_rows* out, const float* lse, const sf_rows* grad_out,
                          const float* grad_lse, const sf_attention_gradients* gradients, int64_t threads) {
  return sf::guarded([&] { sf::backward(*problem, {*out, *grad_out, lse, grad_lse}, *gradients, threads); });
}
