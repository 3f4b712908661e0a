// Fused attention, backward: weights are recomputed block by block from the saved log-sum-exp.
#include <memory>

#include "attention/passes.h"
#include "attention/row_sums.h"
#include "common/errors.h"
#include "common/parallel.h"

namespace sf {
namespace {

// What the forward pass returned, and the gradients of those results.
struct Upstream {
  sf_rows out, grad_out;
  const float *lse, *grad_lse;
};

struct SharedSums {
  RowSums q, k, v;
  float* bias;
};

// Adds `value` to a pair's three rows of a table.
SF_INLINE void add_to_bins(float* table, RowOffset x, RowOffset y, RowOffset z, Vec value) {
  add_to(row_of(table, x), value);
  add_to(row_of(table, y), value);
  add_to(row_of(table, z), value);
}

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
        grad_out_(v_) {}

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

  void add_table_gradients(const sf_tables& target) {
    grad_tables_.query.add_to_table(target.query, problem_.num_bins, problem_.pattern.num_heads);
    grad_tables_.key.add_to_table(target.key, problem_.num_bins, problem_.pattern.num_heads);
    grad_tables_.value.add_to_table(target.value, problem_.num_bins, problem_.pattern.num_heads);
  }

 private:
  // weight = exp(logit - shift) and grad_logit = weight * (grad_weight - delta).
  struct QueryTerms {
    float shift, delta;
  };

  QueryTerms* terms_of(int64_t head) { return terms_.data() + (head - heads_.begin) * kTileQueries; }

  void load_queries(Span slots) {
    const sf_lists& lists = problem_.pattern.queries;
    q_.gather(problem_.q, lists, slots, static_cast<float>(problem_.scale));
    grad_out_.gather(upstream_.grad_out, lists, slots);
    grad_q_.reset_to_zeros(slots.size());
    terms_.resize(static_cast<size_t>(heads_.size() * kTileQueries));
    for (int64_t i = 0; i < slots.size(); ++i) {
      const int64_t row = row_at(lists, slots.begin + i);
      for (int64_t head = heads_.begin; head < heads_.end; ++head) {
        const int64_t at = row * problem_.pattern.num_heads + head;
        const bool blind = upstream_.lse[at] == -kInfinity;
        terms_of(head)[i] = blind ? QueryTerms{0.0f, 0.0f} : QueryTerms{upstream_.lse[at], -upstream_.grad_lse[at]};
      }
      grad_out_.for_vecs(i, upstream_.out, row, [&](float* grad_out, float* out, int64_t lanes, int64_t head) {
        terms_of(head)[i].delta += sum(Vec::load(grad_out) * Vec::load(out, lanes));
      });
    }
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
    const auto dot = problem_.num_bins ? dot_pairs<1> : dot_pairs<0>;
    dot(pairs_, grad_out_.head(head), v_.head(head), tables_.value.head(head), {}, 0.0f, grad_logits);
    through_softmax(head, weights, grad_logits);
    if (sums_.bias) pairs_.add_bias_gradient(problem_, head, grad_logits, sums_.bias);
    if (problem_.num_bins) {
      through_logits_with_tables(head, grad_logits);
      through_values_with_table(head, weights);
    } else {
      sum_over_keys<false>(pairs_, grad_logits, k_.head(head), {}, grad_q_.head(head));
      sum_over_queries(pairs_, grad_logits, q_.head(head), grad_k_.head(head));
      sum_over_queries(pairs_, weights, grad_out_.head(head), grad_v_.head(head));
    }
  }

  // In: logits and the gradients of the weights. Out: the weights after dropout and the gradients of the logits.
  void through_softmax(int64_t head, float* weights, float* gradients) {
    float* factors = problem_.keep_scale != 1.0 ? pairs_.fit(dropout_) : nullptr;
    if (factors) pairs_.dropout_factors(problem_, head, factors);
    const QueryTerms* terms = terms_of(head);
    for (const PairRow row : pairs_.rows()) {
      const Vec shift = Vec::all(terms->shift), delta = Vec::all(terms->delta);
      for (int64_t p = row.at; p < row.at + row.count; p += kLanes) {
        const Vec weight = exp(Vec::load(weights + p) - shift);
        const Vec kept = factors ? Vec::load(factors + p) : Vec::all(1.0f);
        (weight * (Vec::load(gradients + p) * kept - delta)).store(gradients + p);
        (weight * kept).store(weights + p);
      }
      ++terms;
    }
  }

  void through_logits_with_tables(int64_t head, const float* grad_logits) {
    for (int64_t plane = 0; plane < q_.head(head).count; ++plane) {
      const auto at = [&](Planes& planes) { return planes.head(head).plane(plane); };
      const float *q_row = at(q_), *k = at(k_), *query_table = at(tables_.query), *key_table = at(tables_.key);
      float *grad_q_row = at(grad_q_), *grad_k = at(grad_k_);
      float *grad_query_table = at(grad_tables_.query), *grad_key_table = at(grad_tables_.key);
      for (const PairRow row : pairs_.rows()) {
        const Vec query = Vec::load(q_row);
        Vec grad_query = Vec::load(grad_q_row);
        for (int64_t p = 0; p < row.count; ++p) {
          const RowOffset j = row.key[p], x = row.x[p], y = row.y[p], z = row.z[p];
          const Vec gradient = Vec::all(grad_logits[row.at + p]), key = Vec::load(row_of(k, j));
          grad_query = fma(gradient, key + look_up(query_table, row, p), grad_query);
          fma(gradient, query + look_up(key_table, row, p), Vec::load(row_of(grad_k, j))).store(row_of(grad_k, j));
          add_to_bins(grad_query_table, x, y, z, gradient * query);
          add_to_bins(grad_key_table, x, y, z, gradient * key);
        }
        grad_query.store(grad_q_row);
        q_row += kLanes;
        grad_q_row += kLanes;
      }
    }
  }

  void through_values_with_table(int64_t head, const float* weights) {
    for (int64_t plane = 0; plane < v_.head(head).count; ++plane) {
      const auto at = [&](Planes& planes) { return planes.head(head).plane(plane); };
      const float* grad_out_row = at(grad_out_);
      float *grad_v = at(grad_v_), *grad_table = at(grad_tables_.value);
      for (const PairRow row : pairs_.rows()) {
        const Vec grad_out = Vec::load(grad_out_row);
        for (int64_t p = 0; p < row.count; ++p) {
          const RowOffset j = row.key[p], x = row.x[p], y = row.y[p], z = row.z[p];
          const Vec share = Vec::all(weights[row.at + p]) * grad_out;
          add_to(row_of(grad_v, j), share);
          add_to_bins(grad_table, x, y, z, share);
        }
        grad_out_row += kLanes;
      }
    }
  }

  const sf_attention& problem_;
  const Upstream& upstream_;
  SharedSums& sums_;
  int64_t worker_;
  Span heads_;
  TablePlanes tables_, grad_tables_;
  Planes q_, k_, grad_q_, grad_k_, v_, grad_v_, grad_out_;
  PairList pairs_;
  std::vector<QueryTerms> terms_;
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
    for (int64_t t = schedule.tiles_of(w).begin; t < schedule.tiles_of(w).end; ++t) workers[w]->run(tiles[t]);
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
