// What the workers of the backward pass read and add to.
#pragma once

#include "attention/row_sums.h"

namespace sf {

// What the forward pass returned, and the gradients of those results.
struct Upstream {
  sf_rows out, grad_out;
  const float *lse, *grad_lse;
};

struct SharedSums {
  RowSums q, k, v;
  float* bias;
};

// For a tile's queries, weight = exp(logit - shift) and grad_logit = weight * (grad_weight - delta).
class QueryTerms {
 public:
  explicit QueryTerms(Span heads) : heads_(heads), terms_(static_cast<size_t>(2 * heads.size() * kTileQueries)) {}

  float* shift(int64_t head) { return terms_.data() + 2 * (head - heads_.begin) * kTileQueries; }
  float* delta(int64_t head) { return shift(head) + kTileQueries; }

  // `grad_out` holds the same queries. Both terms are 0 in the rest of the last Vec.
  void load(const sf_pattern& pattern, const Upstream& upstream, Span slots, Planes& grad_out) {
    for (int64_t head = heads_.begin; head < heads_.end; ++head) {
      const int64_t last = round_to_lanes(slots.size()) - kLanes;
      Vec::all(0.0f).store(shift(head) + last), Vec::all(0.0f).store(delta(head) + last);
    }
    for (int64_t i = 0; i < slots.size(); ++i) {
      const int64_t row = row_at(pattern.queries, slots.begin + i);
      for (int64_t head = heads_.begin; head < heads_.end; ++head) {
        const int64_t at = row * pattern.num_heads + head;
        const bool blind = upstream.lse[at] == -kInfinity;
        shift(head)[i] = blind ? 0.0f : upstream.lse[at];
        delta(head)[i] = blind ? 0.0f : -upstream.grad_lse[at];
      }
      grad_out.for_vecs(i, upstream.out, row, [&](float* gradient, float* out, int64_t lanes, int64_t head) {
        delta(head)[i] += sum(Vec::load(gradient) * Vec::load(out, lanes));
      });
    }
  }

 private:
  Span heads_;
  Aligned<float> terms_;
};

}  // namespace sf
