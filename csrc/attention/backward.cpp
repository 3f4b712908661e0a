// Fused attention, backward: weights are recomputed block by block from the saved log-sum-exp.
#include <memory>

#include "attention/dense_tiles.h"
#include "attention/passes.h"
#include "common/errors.h"
#include "common/parallel.h"

namespace sf {
namespace {

class BackwardWorker {
 public:
  BackwardWorker(const sf_attention& problem, const Upstream& upstream, SharedSums& sums, int64_t worker, Span heads)
      : problem_(problem),
        upstream_(upstream),
        sums_(sums),
        worker_(worker),
        heads_(heads),
        tables_(problem, problem.tables, heads),
        grad_tables_(problem, sf_tables{}, heads),
        q_(heads, problem.q.width),
        k_(q_),
        grad_q_(q_),
        grad_k_(q_),
        v_(heads, problem.v.width),
        grad_v_(v_),
        grad_out_(v_),
        terms_(heads) {}

  void run(const Tile& tile) {
    load_queries(tile.queries);
    for_key_blocks(tile, 2 * heads_.size() * (problem_.k.width + problem_.v.width), [&](Span keys) {
      bool loaded = false;
      const auto load = [&] {
        load_keys(keys);
        loaded = true;
      };
      for_visible_heads(problem_, tile, keys, heads_, pairs_, load, [&](int64_t head) { differentiate(head); });
      if (!loaded) return;
      sums_.k.add(worker_, grad_k_, keys);
      sums_.v.add(worker_, grad_v_, keys);
    });
    sums_.q.add(worker_, grad_q_, tile.queries, static_cast<float>(problem_.scale));
  }

  void add_table_gradients(const sf_tables& target) { grad_tables_.add_to(target); }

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

  void differentiate(int64_t head) {
    float *weights = pairs_.fit(weights_), *grad_logits = pairs_.fit(grad_logits_);
    compute_logits(problem_, pairs_, head, q_, k_, tables_, weights);
    const auto dot = problem_.num_bins ? dot_pairs<Dot::kValues> : dot_pairs<Dot::kPlain>;
    dot(pairs_, grad_out_.head(head), v_.head(head), tables_.head(head), 0.0f, grad_logits);
    through_softmax(head, weights, grad_logits);
    if (sums_.bias) pairs_.add_bias_gradient(problem_, head, grad_logits, sums_.bias);
    if (!problem_.num_bins) {
      sum_over_keys<false>(pairs_, grad_logits, k_.head(head), {}, grad_q_.head(head));
      sum_over_queries(pairs_, grad_logits, q_.head(head), grad_k_.head(head));
      return sum_over_queries(pairs_, weights, grad_out_.head(head), grad_v_.head(head));
    }
    const int64_t logit_planes = q_.head(head).count, value_planes = v_.head(head).count;
    for (int64_t plane = 0; plane < logit_planes; ++plane) through_logits(head, plane);
    int64_t plane = 0;
    for (; plane < std::min(logit_planes, value_planes); ++plane) add_to_bins<true, true>(head, plane);
    for (; plane < logit_planes; ++plane) add_to_bins<true, false>(head, plane);
    for (; plane < value_planes; ++plane) add_to_bins<false, true>(head, plane);
  }

  // In: logits and the gradients of the weights. Out: the weights after dropout and the gradients of the logits.
  void through_softmax(int64_t head, float* weights, float* gradients) {
    float* factors = problem_.keep_scale != 1.0 ? pairs_.fit(dropout_) : nullptr;
    if (factors) pairs_.dropout_factors(problem_, head, factors);
    const float *shifts = terms_.shift(head), *deltas = terms_.delta(head);
    for (const PairRow row : pairs_.rows()) {
      const Vec shift = Vec::all(*shifts++), delta = Vec::all(*deltas++);
      for (int64_t p = row.at; p < row.at + row.count; p += kLanes) {
        const Vec weight = exp(Vec::load(weights + p) - shift);
        const Vec kept = factors ? Vec::load(factors + p) : Vec::all(1.0f);
        (weight * (Vec::load(gradients + p) * kept - delta)).store(gradients + p);
        (weight * kept).store(weights + p);
      }
    }
  }

  // One plane of the gradients of q and k. It reads the tables and `add_to_bins` writes theirs: both would not fit.
  SF_NOINLINE void through_logits(int64_t head, int64_t plane) {
    const auto at = [&](auto& planes) { return planes.head(head).plane(plane); };
    const float *q_row = at(q_), *k = at(k_), *tables = at(tables_);
    float *grad_q_row = at(grad_q_), *grad_k = at(grad_k_);
    for (const PairRow row : pairs_.rows()) {
      const float* grad_logits = grad_logits_.data() + row.at;
      const Vec query = Vec::load(q_row);
      Vec grad_query = Vec::load(grad_q_row);
      for (int64_t p = 0; p < row.count; ++p) {
        const Vec gradient = Vec::all(grad_logits[p]), key = Vec::load(row_of(k, row.key[p]));
        float* grad_key = row_of(grad_k, row.key[p]);
        grad_query = fma(gradient, key + look_up(tables + kQueryTable, row, p), grad_query);
        fma(gradient, query + look_up(tables + kKeyTable, row, p), Vec::load(grad_key)).store(grad_key);
      }
      grad_query.store(grad_q_row);
      q_row += kLanes, grad_q_row += kLanes;
    }
  }

  // One plane of the gradients of the query and key tables, and of v and its table. With all three tables in one loop,
  // successive pairs that share a bin are far enough apart not to wait for each other's stores.
  template <bool kLogits, bool kValues>
  SF_NOINLINE void add_to_bins(int64_t head, int64_t plane) {
    const auto at = [&](auto& planes, bool used) { return used ? planes.head(head).plane(plane) : nullptr; };
    const float *q = at(q_, kLogits), *k = at(k_, kLogits), *grad_out = at(grad_out_, kValues);
    float *grad_v = at(grad_v_, kValues), *tables = at(grad_tables_, true);
    const Vec zero = Vec::all(0.0f);
    int64_t place = 0;
    for (const PairRow row : pairs_.rows()) {
      const float *weights = weights_.data() + row.at, *grad_logits = grad_logits_.data() + row.at;
      const Vec query = kLogits ? Vec::load(q + place) : zero, upstream = kValues ? Vec::load(grad_out + place) : zero;
      for (int64_t p = 0; p < row.count; ++p) {
        const RowOffset j = row.key[p], x = row.bin(0, p), y = row.bin(1, p), z = row.bin(2, p);
        const Vec gradient = Vec::all(grad_logits[p]), by_value = Vec::all(weights[p]) * upstream;
        const Vec by_query = gradient * query, by_key = kLogits ? gradient * Vec::load(row_of(k, j)) : zero;
        if constexpr (kValues) add_to(row_of(grad_v, j), by_value);
        for (float* bin : {row_of(tables, x), row_of(tables, y), row_of(tables, z)}) {
          if constexpr (kLogits) add_to(bin + kQueryTable, by_query), add_to(bin + kKeyTable, by_key);
          if constexpr (kValues) add_to(bin + kValueTable, by_value);
        }
      }
      place += kLanes;
    }
  }

  const sf_attention& problem_;
  const Upstream& upstream_;
  SharedSums& sums_;
  int64_t worker_;
  Span heads_;
  Tables tables_, grad_tables_;
  Planes q_, k_, grad_q_, grad_k_, v_, grad_v_, grad_out_;
  PairList pairs_;
  QueryTerms terms_;
  Aligned<float> weights_, grad_logits_, dropout_;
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

  std::vector<std::unique_ptr<BackwardWorker>> workers(static_cast<size_t>(schedule.workers()));
  parallel_for(schedule.workers(), 1, threads, [&](int64_t w, int64_t) {
    workers[w] = std::make_unique<BackwardWorker>(problem, upstream, sums, w, schedule.heads_of(w));
    DenseBackward dense(problem, upstream, sums, w, schedule.heads_of(w));
    for (int64_t t = schedule.tiles_of(w).begin; t < schedule.tiles_of(w).end; ++t) {
      is_dense(problem, tiles[t]) ? dense.run(tiles[t]) : workers[w]->run(tiles[t]);
    }
    dense.finish();
  });
  for (RowSums* rows : {&sums.q, &sums.k, &sums.v}) rows->finish();
  parallel_workers(problem.num_bins ? schedule.head_parts : 1, [&](int64_t head_part) {
    for (int64_t w = head_part; w < schedule.workers(); w += schedule.head_parts) {
      workers[w]->add_table_gradients(gradients.tables);
    }
  });
}

}  // namespace
}  // namespace sf

int sf_attention_backward(const sf_attention* problem, const sf_rows* out, const float* lse, const sf_rows* grad_out,
                          const float* grad_lse, const sf_attention_gradients* gradients, int64_t threads) {
  return sf::guarded([&] { sf::backward(*problem, {*out, *grad_out, lse, grad_lse}, *gradients, threads); });
}
