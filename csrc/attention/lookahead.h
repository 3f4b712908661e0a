// Fetches the rows of the next tile from memory while this one is computed.
#pragma once

#include "attention/planes.h"

namespace sf {

// The passes call `step` for each query. Made all at once, the requests would stall like the loads that they precede.
class Lookahead {
 public:
  using Tensors = std::initializer_list<const sf_rows*>;

  // Lists the tile's rows, to be asked for in the course of so many steps.
  void list(const sf_attention& problem, const Tile& tile, Span heads, Tensors by_query, Tensors by_key,
            int64_t steps) {
    const sf_pattern& pattern = problem.pattern;
    count_ = next_ = 0;
    if (problem.num_bins) add({const_cast<float*>(problem.key_xyz), 3, 0, 3}, pattern.keys, tile.keys, {0, 1});
    for (const sf_rows* rows : by_query) add(*rows, pattern.queries, tile.queries, heads);
    for (const sf_rows* rows : by_key) add(*rows, pattern.keys, tile.keys, heads);
    per_step_ = count_ / steps + 1;
  }

  SF_INLINE void step(int64_t steps) {
    int64_t next = next_;
    for (const int64_t end = std::min(next + steps * per_step_, count_); next < end; ++next) SF_PREFETCH(lines_[next]);
    next_ = next;
  }

 private:
  // What does not fit is left out: large tiles spend little of their time on fetching rows.
  void add(const sf_rows& rows, const sf_lists& lists, Span slots, Span heads) {
    const int64_t fitting = (kMostLines - count_) / std::max<int64_t>(1, heads.size() * vecs_for(rows.width));
    const int64_t size = std::min(slots.size(), fitting), stride = rows.row_stride;
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      for (int64_t c = 0; c < rows.width; c += kLanes, count_ += size) {
        const float *first = head_of(rows, 0, head) + c, **lines = lines_ + count_;
        for (int64_t i = 0; i < size; ++i) lines[i] = first + row_at(lists, slots.begin + i) * stride;
      }
    }
  }

  static constexpr int64_t kMostLines = 2048;
  const float* lines_[kMostLines];
  int64_t count_ = 0, next_ = 0, per_step_ = 0;
};

}  // namespace sf
