// The visible pairs of one block, query by query. Hidden pairs are dropped here, once for all heads, so that the cost
// of everything after follows the pairs that count.
#pragma once

#include <type_traits>

#include "attention/tiles.h"
#include "common/simd.h"

namespace sf {

// Where a row starts in a plane. It counts bytes, which saves the inner loops a shift for each of a pair's rows.
using RowOffset = uint32_t;
constexpr RowOffset kRowBytes = kLanes * sizeof(float);

template <class Float>
SF_INLINE Float* row_of(Float* plane, RowOffset offset) {
  using Byte = std::conditional_t<std::is_const_v<Float>, const char, char>;
  return reinterpret_cast<Float*>(reinterpret_cast<Byte*>(plane) + offset);
}

// From a pair's bin on one axis to that on the next. A constant frees two registers in the inner loops.
constexpr int64_t kAxisStride = kTileQueries * kBlockKeys + 21 * kLanes;

// One query's pairs. Keys and bins stay valid up to the next multiple of 4, so that loops may run that far.
struct PairRow {
  const RowOffset *key, *bins;
  int64_t count;
  int64_t at;          // Where the row starts in a buffer of per-pair values; a multiple of kLanes.
  int64_t first_pair;  // The number of the pair of this query with the block's first key.

  RowOffset bin(int axis, int64_t p) const { return bins[axis * kAxisStride + p]; }
  int64_t pair(int64_t p) const { return first_pair + key[p] / kRowBytes; }
};

class PairList {
 public:
  // Lists every pair of the tile's queries with `keys`, without bins.
  void list_all(const Tile& tile, Span keys);

  // Lists the pairs that `head` sees, with their bins if there are tables. Returns whether there is one.
  bool list_visible(const sf_attention& problem, const Tile& tile, Span keys, int64_t head);

  const std::vector<PairRow>& rows() const { return rows_; }

  // Grows `buffer` to hold one value per pair.
  float* fit(Aligned<float>& buffer) const {
    if (buffer.size() < capacity_) buffer.resize(capacity_);
    return buffer.data();
  }

  void add_bias(const sf_attention& problem, int64_t head, float* logits) const;
  void add_bias_gradient(const sf_attention& problem, int64_t head, const float* grad_logits, float* grad_bias) const;

  // Writes 0 for each dropped pair and keep_scale for the others.
  void dropout_factors(const sf_attention& problem, int64_t head, float* factors) const;

 private:
  void drop_hidden(const sf_attention& problem, const Tile& tile, Span keys, int64_t head);
  void find_bins(const sf_attention& problem, const Tile& tile, Span keys);

  std::vector<PairRow> rows_;
  size_t capacity_ = 0;
  Aligned<RowOffset> all_keys_, visible_keys_, bins_;
  float key_xyz_[3][kBlockKeys] = {}, visible_xyz_[3][kBlockKeys] = {};
  std::vector<uint8_t> visible_;
};

}  // namespace sf
