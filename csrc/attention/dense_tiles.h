// Tiles whose queries see all or much of their keys, as register-blocked matrix products.
//
// Queries lie in the lanes, so logits are [keys, queries] and the softmax needs no sum across lanes. Channels are then
// the depth or the rows of a product, which are not padded: a head of 18 costs 18 / 16 of a head of 16.
#pragma once

#include "attention/softmax.h"
#include "attention/upstream.h"

namespace sf {

// Whether matrix products beat pair lists on this tile. Both passes decide alike, so their logits agree to the bit.
bool is_dense(const sf_attention& problem, const Tile& tile);

// A [channels, queries] matrix for each head, stored as strips of one Vec of queries.
class Columns {
 public:
  Columns(Span heads, int64_t width) : heads_(heads), width_(width) {}

  float* strip(int64_t head, int64_t vector) {
    return data_.data() + ((head - heads_.begin) * vecs_for(queries_) + vector) * width_ * kLanes;
  }
  Right right(int64_t head, int64_t vector) { return {strip(head, vector), kLanes, width_ * kLanes}; }
  void reset_to_zeros(int64_t queries);
  void transpose_from(Planes& planes, int64_t queries);
  void transpose_to(Planes& planes);

 private:
  Span heads_;
  int64_t width_, queries_ = 0;
  Aligned<float> data_;
};

// What both passes do: load a tile's queries and a block of its keys, and multiply them. A step counts the loaded keys
// from 0, and a strip is `Vectors` Vecs of queries from Vec `first`.
class DenseLogits {
 protected:
  DenseLogits(const sf_attention& problem, Span heads);

  void load_queries(const Tile& tile);
  bool holds(Span keys) const { return keys.begin == keys_.begin && keys.end == keys_.end; }
  void load_keys(const Tile& tile, Span keys);
  // Calls finish(key in the step, v, logits), with -inf where masked.
  template <int Vectors, class Finish>
  void for_logits(int64_t head, Span step, int64_t first, Finish&& finish);

  const sf_attention& problem_;
  Span heads_, keys_{0, 0};
  int64_t queries_ = 0;
  Planes q_, k_, v_;
  Columns q_columns_;
  Aligned<float> hidden_;  // [keys, queries], 0 or -inf
};

class DenseForward : DenseLogits {
 public:
  explicit DenseForward(const sf_attention& problem);
  void run(const Tile& tile, RunningSoftmax& softmax);

 private:
  template <int Vectors>
  void attend(int64_t head, Span step, int64_t first, RunningSoftmax& softmax);

  Columns sums_;
};

class DenseBackward : DenseLogits {
 public:
  DenseBackward(const sf_attention& problem, const Upstream& upstream, SharedSums& sums, int64_t worker, Span heads);
  void run(const Tile& tile);
  void finish();  // Hands in the gradients of the loaded keys. Call it after the last tile.

 private:
  template <int Vectors>
  void differentiate(int64_t head, Span step, int64_t first);
  void sum_over_queries(int64_t head, Span step, const float* weights, Planes& rows, Columns& columns, int64_t width,
                        Planes& sums);

  const Upstream& upstream_;
  SharedSums& sums_;
  int64_t worker_;
  Planes grad_out_, grad_k_, grad_v_;
  Columns grad_out_columns_, grad_q_columns_;
  Aligned<float> weights_, grad_logits_;  // [keys of a step, queries]
  QueryTerms terms_;
};

}  // namespace sf
