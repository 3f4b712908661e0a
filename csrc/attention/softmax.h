// The online softmax of the forward pass.
#pragma once

#include <cmath>

#include "attention/pair_list.h"
#include "attention/planes.h"

namespace sf {

// What to subtract from logits before exp: their maximum, or 0 where all are hidden (-inf - -inf is NaN).
inline float finite_shift(float largest) { return largest == -kInfinity ? 0.0f : largest; }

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

  // Takes in a block's logits and turns them into its weights, with zeros in the rest of each query's last Vec.
  void absorb(const PairList& pairs, int64_t head, float* logits) {
    const PairRow* rows = pairs.rows().data();
    float *largest = this->largest(head), *total = this->total(head);
    for (int64_t i = 0; i < queries_; ++i) {
      if (rows[i].count == 0) continue;
      const int64_t whole = (rows[i].count - 1) / kLanes * kLanes;
      float* row = logits + rows[i].at;
      Vec top = select(first_lanes(rows[i].count - whole), Vec::load(row + whole), Vec::all(-kInfinity));
      top.store(row + whole);
      top = max(top, Vec::all(largest[i]));
      for (int64_t p = 0; p < whole; p += kLanes) top = max(Vec::load(row + p), top);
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

  float* largest(int64_t head) { return largest_.data() + head * queries_; }
  float* total(int64_t head) { return total_.data() + head * queries_; }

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

}  // namespace sf
