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

// A [channels, queries] matrix for each head.
class Columns {
 public:
  Columns(Span heads, int64_t width) : heads_(heads), width_(width) {}

  Target head(int64_t head) { return {data_.data() + (head - heads_.begin) * width_ * stride_, stride_, queries_}; }
  void resize(int64_t queries);  // Leaves the contents undefined.
  void reset_to_zeros(int64_t queries);
  void transpose_from(Planes& rows, int64_t queries);

 private:
  Span heads_;
  int64_t width_, queries_ = 0, stride_ = 0;
  Aligned<float> data_;
};

// What both passes do: load a tile's queries and a block of its keys, and multiply them.
class DenseLogits {
 protected:
  DenseLogits(const sf_attention& problem, Span heads);

  void load_queries(const Tile& tile);
  void load_keys(const Tile& tile, Span keys);
  // The logits of some of the loaded keys, which count from 0; -inf where masked.
  Target logits(int64_t head, Span step);

  const sf_attention& problem_;
  Span heads_;
  Planes q_, k_, v_;
  Columns q_columns_, hidden_, logits_;
};

class DenseForward : DenseLogits {
 public:
  explicit DenseForward(const sf_attention& problem);
  void run(const Tile& tile, RunningSoftmax& softmax);

 private:
  void attend(int64_t head, Span step);

  Columns sums_, state_;  // The rows of the state are the largest logits and the sums of the weights.
};

class DenseBackward : DenseLogits {
 public:
  DenseBackward(const sf_attention& problem, const Upstream& upstream, SharedSums& sums, int64_t worker, Span heads);
  void run(const Tile& tile);

 private:
  void differentiate(int64_t head, Span step);

  const Upstream& upstream_;
  SharedSums& sums_;
  int64_t worker_;
  Planes grad_out_, grad_k_, grad_v_;
  Columns grad_out_columns_, grad_q_columns_, grad_logits_;
  QueryTerms terms_;
};

}  // namespace sf
