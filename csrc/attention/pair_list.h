// The visible pairs of one block, query by query. Hidden pairs are dropped here, once for all heads, so that the cost
// of everything after follows the pairs that count.
#pragma once

#include <memory>
#include <type_traits>

#include "attention/lookahead.h"

namespace sf {

// Where a row starts in a plane. It counts bytes, which saves the inner loops a shift for each of a pair's rows.
using RowOffset = uint32_t;
constexpr RowOffset kRowBytes = kLanes * sizeof(float);

template <class Float>
SF_INLINE Float* row_of(Float* plane, size_t offset) {
  using Byte = std::conditional_t<std::is_const_v<Float>, const char, char>;
  return reinterpret_cast<Float*>(reinterpret_cast<Byte*>(plane) + offset);
}

// From a pair's bin on one axis to that on the next. A constant frees two registers in the inner loops.
constexpr int64_t kAxisStride = kTileQueries * kBlockKeys + 21 * kLanes;

// One query's pairs. Its keys may be read to the end of their last Vec.
struct PairRow {
  const RowOffset *key, *bins;
  int64_t count;
  int64_t at;          // Where the row starts in a buffer of per-pair values; a multiple of kLanes.
  int64_t first_pair;  // The number of the pair of this query with the block's first key.

  int64_t pair(int64_t p) const { return first_pair + key[p] / kRowBytes; }
};

// Successive queries that a pass takes together. Several see every key of the block, and share the loads of its rows.
template <int kCount>
struct Queries {
  static constexpr int kSize = kCount;
  int64_t first;
  PairRow row;
  int64_t step;  // From one query's pairs to the next one's.

  // Where pair p of query r has its key in a plane, and its value in a buffer of per-pair values.
  size_t key(int64_t p) const { return kCount == 1 ? row.key[p] : static_cast<size_t>(p) * kRowBytes; }
  int64_t at(int r, int64_t p) const { return row.at + r * step + p; }
  RowOffset bin(int r, int64_t p, int axis) const { return (row.bins + r * step)[axis * kAxisStride + p]; }

  // Query r's Vec in a plane.
  template <class Float>
  Float* in(Float* plane, int r) const {
    return plane + (first + r) * kLanes;
  }
};

class PairList {
 public:
  // Lists every pair of the tile's queries with `keys`, without bins.
  void list_all(const Tile& tile, Span keys);

  // Lists the pairs that `head` sees, with their bins if there are tables. Returns whether there is one.
  bool list_visible(const sf_attention& problem, const Tile& tile, Span keys, int64_t head);

  const std::vector<PairRow>& rows() const { return rows_; }

  // Calls body(Queries) for the queries from `first` on, kMost at a time where it can.
  template <int kMost, class Body>
  SF_INLINE void for_queries(Body&& body, int64_t first = 0) {
    const auto size = static_cast<int64_t>(rows_.size());
    for (; (kMost == 1 || complete_) && first + kMost <= size; first += kMost) {
      ahead.step(kMost);
      body(Queries<kMost>{first, rows_[first], round_to_lanes(rows_[first].count)});
    }
    if constexpr (kMost > 1) for_queries<kMost / 2>(body, first);
  }

  // Calls body(query, place) for each Vec that the pairs fill in a buffer of per-pair values, wholly or in part.
  template <class Body>
  SF_INLINE void for_vecs(Body&& body) const {
    int64_t i = 0;
    for (const PairRow row : rows_) {
      for (int64_t at = row.at; at < row.at + row.count; at += kLanes) body(i, at);
      ++i;
    }
  }

  // Grows `buffer` to hold one value per pair.
  float* fit(Aligned<float>& buffer) const {
    if (buffer.size() < capacity_) buffer.resize(capacity_);
    return buffer.data();
  }

  void add_bias(const sf_attention& problem, int64_t head, float* logits) const;
  void add_bias_gradient(const sf_attention& problem, int64_t head, const float* grad_logits, float* grad_bias) const;

  // Writes 0 for each dropped pair and keep_scale for the others.
  void dropout_factors(const sf_attention& problem, int64_t head, float* factors) const;

  Lookahead ahead;
  Aligned<float> spare;  // Per-pair values that do not outlive a pass.

 private:
  void drop_hidden(const sf_attention& problem, const Tile& tile, Span keys, int64_t head);
  void find_bins(const sf_attention& problem, const Tile& tile, Span keys);

  std::vector<PairRow> rows_;
  size_t capacity_ = 0;
  bool complete_ = false;  // No pair is hidden.
  Aligned<RowOffset> all_keys_, visible_keys_;
  struct alignas(64) Bins {
    RowOffset offsets[3 * kAxisStride];
  };
  std::unique_ptr<Bins> bins_{new Bins};  // Not cleared: small tiles touch little of it.
  float key_xyz_[3][kBlockKeys] = {}, visible_xyz_[3][kBlockKeys] = {};
  std::vector<uint8_t> visible_;
};

}  // namespace sf
