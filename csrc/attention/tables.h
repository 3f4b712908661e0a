// The working layout of the position tables. In each plane of a head, a bin holds for each axis a Vec of each of the
// three tables and then of their gradients, so that a pair finds all that it reads and adds to from three addresses.
#pragma once

#include "attention/planes.h"

namespace sf {

constexpr int kQueryTable = 0, kKeyTable = kLanes, kValueTable = 2 * kLanes, kGradient = 3 * kLanes;
constexpr int kAxis = 6 * kLanes;
constexpr int kBin = 3 * kAxis + kLanes;  // An odd number of cache lines spreads the bins over all cache sets.

class Tables {
 public:
  // A table that the problem lacks is all zeros, like the gradients.
  Tables(const sf_attention& problem, Span heads)
      : problem_(problem),
        heads_(heads),
        planes_(vecs_for(std::max(problem.q.width, problem.v.width))),
        stride_(problem.num_bins * kBin),
        data_(static_cast<size_t>(heads.size() * planes_ * stride_)) {
    for_entries(problem.tables, 0, [](float& packed, float entry) { packed = entry; });
  }

  HeadPlanes head(int64_t head) { return {data_.data() + (head - heads_.begin) * planes_ * stride_, planes_, stride_}; }

  void add_gradients_to(const sf_tables& tables) {
    for_entries(tables, kGradient, [](float packed, float& entry) { entry += packed; });
  }

 private:
  template <class Body>
  void for_entries(const sf_tables& tables, int first, Body&& body) {
    const int64_t bins = problem_.num_bins;
    const auto visit = [&](float* table, int64_t width, int64_t place) {
      for (int64_t bin = 0; table && bin < bins; ++bin) {
        for (int64_t h = heads_.begin; h < heads_.end; ++h) {
          float* entries = table + (bin * problem_.pattern.num_heads + h) * width * 3;
          for (int64_t c = 0; c < width; ++c) {
            float* packed = head(h).plane(c / kLanes) + bin * kBin + first + place + c % kLanes;
            for (int64_t axis = 0; axis < 3; ++axis) body(packed[axis * kAxis], entries[c * 3 + axis]);
          }
        }
      }
    };
    visit(tables.query, problem_.q.width, kQueryTable);
    visit(tables.key, problem_.q.width, kKeyTable);
    visit(tables.value, problem_.v.width, kValueTable);
  }

  const sf_attention& problem_;
  Span heads_;
  int64_t planes_, stride_;
  Aligned<float> data_;
};

}  // namespace sf
