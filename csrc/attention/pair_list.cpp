#include "attention/pair_list.h"

#include "attention/tables.h"

namespace sf {
namespace {

template <class Buffer>
void grow(Buffer& buffer, size_t size) {
  if (buffer.size() < size) buffer.resize(size);
}

// The same hash as dropout_hash in stratformer/ops/attention/backends/problem.py.
SF_INLINE uint32_t mix(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x7FEB352Du;
  bits = (bits ^ bits >> 15) * 0x846CA68Bu;
  return bits ^ bits >> 16;
}

}  // namespace

void PairList::list_all(const Tile& tile, Span keys) {
  const int64_t padded = round_to_lanes(keys.size());
  while (static_cast<int64_t>(all_keys_.size()) < padded) {
    all_keys_.push_back(static_cast<RowOffset>(all_keys_.size() * kRowBytes));
  }
  complete_ = true;
  rows_.resize(static_cast<size_t>(tile.queries.size()));
  capacity_ = rows_.size() * static_cast<size_t>(padded);
  for (int64_t i = 0; i < tile.queries.size(); ++i) {
    const int64_t first_pair = tile.pair(tile.queries.begin + i, keys.begin);
    rows_[i] = {all_keys_.data(), nullptr, keys.size(), i * padded, first_pair};
  }
}

bool PairList::list_visible(const sf_attention& problem, const Tile& tile, Span keys, int64_t head) {
  list_all(tile, keys);
  if (problem.causal && !problem.query_rank) {
    const int64_t shift = tile.group_keys.end - tile.group_queries.end + tile.queries.begin - keys.begin;
    for (int64_t i = 0; i < tile.queries.size(); ++i) rows_[i].count = std::clamp<int64_t>(i + shift + 1, 0, keys.size());
    complete_ = rows_.front().count == keys.size();
  }
  if (problem.mask || problem.query_rank) drop_hidden(problem, tile, keys, head);
  if (std::none_of(rows_.begin(), rows_.end(), [](const PairRow& row) { return row.count > 0; })) return false;
  if (problem.num_bins) find_bins(problem, tile, keys);
  return true;
}

void PairList::drop_hidden(const sf_attention& problem, const Tile& tile, Span keys, int64_t head) {
  complete_ = false;
  grow(visible_keys_, capacity_ + kLanes);
  grow(visible_, static_cast<size_t>(keys.size()));
  const int64_t step = problem.mask_heads;
  int64_t at = 0;
  for (int64_t i = 0; i < tile.queries.size(); ++i) {
    PairRow& row = rows_[i];
    const int64_t candidates = row.count;
    const uint8_t* visible = problem.mask ? problem.mask + row.first_pair * step + (step > 1 ? head : 0) : nullptr;
    if (problem.query_rank || step > 1) {
      for (int64_t j = 0; j < candidates; ++j) visible_[j] = !visible || visible[j * step];
      visible = visible_.data();
    }
    if (problem.query_rank) {
      const int64_t rank = problem.query_rank[row_at(problem.pattern.queries, tile.queries.begin + i)];
      for (int64_t j = 0; j < candidates; ++j) {
        visible_[j] &= problem.key_rank[row_at(problem.pattern.keys, keys.begin + j)] <= rank;
      }
    }
    RowOffset* kept = visible_keys_.data() + at;
    int64_t count = 0;
    for (int64_t j = 0; j < candidates; ++j) {  // Without a branch, which a random mask would defeat.
      kept[count] = static_cast<RowOffset>(j * kRowBytes);
      count += visible[j] != 0;
    }
    row.key = kept;
    row.count = count;
    row.at = at;
    at += round_to_lanes(count);
  }
}

void PairList::find_bins(const sf_attention& problem, const Tile& tile, Span keys) {
  const Vec offset = Vec::all(static_cast<float>(problem.position_offset));
  const Vec inverse_step = Vec::all(static_cast<float>(problem.inverse_step));
  const Vec last_bin = Vec::all(static_cast<float>(problem.num_bins - 1));
  for (int64_t j = 0; j < keys.size(); ++j) {
    const float* xyz = problem.key_xyz + 3 * row_at(problem.pattern.keys, keys.begin + j);
    for (int axis = 0; axis < 3; ++axis) key_xyz_[axis][j] = xyz[axis];
  }
  for (int64_t i = 0; i < tile.queries.size(); ++i) {
    PairRow& row = rows_[i];
    const int64_t count = row.count;
    const bool filtered = row.key != all_keys_.data();
    for (int64_t p = 0; filtered && p < count; ++p) {
      for (int axis = 0; axis < 3; ++axis) visible_xyz_[axis][p] = key_xyz_[axis][row.key[p] / kRowBytes];
    }
    const auto& coordinates = filtered ? visible_xyz_ : key_xyz_;
    const float* query = problem.query_xyz + 3 * row_at(problem.pattern.queries, tile.queries.begin + i);
    RowOffset* bins = bins_->offsets + row.at;
    row.bins = bins;
    const Vec origin[] = {Vec::all(query[0]), Vec::all(query[1]), Vec::all(query[2])};
    for (int64_t p = 0; p < count; p += kLanes) {
      SF_UNROLL for (int axis = 0; axis < 3; ++axis) {
        const Vec scaled = ((origin[axis] - Vec::load(coordinates[axis] + p)) + offset) * inverse_step;
        const Vec bin = min(max(scaled, Vec::all(0.0f)), last_bin);  // In this order NaN becomes 0.
        bin.store_int(reinterpret_cast<int32_t*>(bins + axis * kAxisStride + p), kBin * sizeof(float));
      }
    }
  }
}

void PairList::add_bias(const sf_attention& problem, int64_t head, float* logits) const {
  const int64_t step = problem.bias_heads;
  const float* bias = problem.bias + (step > 1 ? head : 0);
  for (const PairRow& row : rows_) {
    for (int64_t p = 0; p < row.count; ++p) logits[row.at + p] += bias[row.pair(p) * step];
  }
}

void PairList::add_bias_gradient(const sf_attention& problem, int64_t head, const float* grad_logits,
                                 float* grad_bias) const {
  const int64_t step = problem.bias_heads;
  grad_bias += step > 1 ? head : 0;
  for (const PairRow& row : rows_) {
    for (int64_t p = 0; p < row.count; ++p) grad_bias[row.pair(p) * step] += grad_logits[row.at + p];
  }
}

void PairList::dropout_factors(const sf_attention& problem, int64_t head, float* factors) const {
  const auto seed = static_cast<uint32_t>(problem.seed), threshold = static_cast<uint32_t>(problem.drop_threshold);
  const uint32_t head_seed = static_cast<uint32_t>(problem.seed >> 32) + static_cast<uint32_t>(head) * 0x85EBCA77u;
  const auto keep_scale = static_cast<float>(problem.keep_scale);
  for (const PairRow row : rows_) {
    // The upper half of the pair number changes at most once within a row, which keeps the loop in 32 bits.
    const auto low = static_cast<uint32_t>(row.first_pair), high = static_cast<uint32_t>(row.first_pair >> 32);
    const uint32_t stream = mix(head_seed + high * 0x9E3779B1u), next = mix(head_seed + (high + 1) * 0x9E3779B1u);
    for (int64_t p = 0; p < round_to_lanes(row.count); ++p) {
      const uint32_t pair = low + row.key[p] / kRowBytes;
      const uint32_t hash = mix(mix(pair + seed) ^ (pair < low ? next : stream)) >> 8;
      factors[row.at + p] = hash >= threshold ? keep_scale : 0.0f;
    }
  }
}

}  // namespace sf
