// The working layout of rows and tables. A head's channels are cut into planes of 16, and a plane holds one Vec per
// row, so that the same loops serve every head size and each works on a few kilobytes.
#pragma once

#include "attention/tiles.h"
#include "common/simd.h"

namespace sf {

inline float* head_of(const sf_rows& rows, int64_t row, int64_t head) {
  return rows.data + row * rows.row_stride + head * rows.head_stride;
}

// One head's planes.
struct HeadPlanes {
  float* data;
  int64_t count, stride;
  float* plane(int64_t index) const { return data + index * stride; }
};

class Planes {
 public:
  Planes(Span heads, int64_t width) : heads_(heads), width_(width), planes_(vecs_for(width)) {}

  HeadPlanes head(int64_t head) { return {data_.data() + (head - heads_.begin) * planes_ * stride_, planes_, stride_}; }

  void reset_to_zeros(int64_t rows) {
    resize(rows);
    std::fill_n(data_.data(), heads_.size() * planes_ * stride_, 0.0f);
  }

  // Copies the rows that `lists` holds at `slots`, times `scale`.
  void gather(const sf_rows& source, const sf_lists& lists, Span slots, float scale = 1.0f) {
    resize(slots.size());
    for (int64_t i = 0; i < slots.size(); ++i) {
      for_vecs(i, source, row_at(lists, slots.begin + i), [scale](float* packed, float* row, int64_t lanes, int64_t) {
        (Vec::load(row, lanes) * Vec::all(scale)).store(packed);
      });
    }
  }

  // Calls body(packed, unpacked, lanes in use, head) for each Vec of packed row i and of `row` in `rows`.
  template <class Body>
  SF_INLINE void for_vecs(int64_t i, const sf_rows& rows, int64_t row, Body&& body) {
    const int64_t width = width_, stride = stride_, head_stride = rows.head_stride, last_head = heads_.end;
    if (width == 0) return;
    float* packed = data_.data() + i * kLanes;
    float* unpacked = head_of(rows, row, heads_.begin);
    for (int64_t head = heads_.begin; head < last_head; ++head, unpacked += head_stride) {
      for (int64_t c = 0; c < width; c += kLanes, packed += stride) body(packed, unpacked + c, width - c, head);
    }
  }

  // A table [bins, heads, width, 3] becomes the rows axis * bins + bin. A null table is all zeros.
  void load_table(float* table, int64_t bins, int64_t all_heads) {
    reset_to_zeros(3 * bins);
    if (table) for_table_entries(table, bins, all_heads, [](float& packed, float& entry) { packed = entry; });
  }

  void add_to_table(float* table, int64_t bins, int64_t all_heads) {
    if (table) for_table_entries(table, bins, all_heads, [](float& packed, float& entry) { entry += packed; });
  }

 private:
  void resize(int64_t rows) {
    stride_ = (rows | 1) * kLanes;  // An odd number of cache lines keeps a row's planes in different cache sets.
    const size_t size = static_cast<size_t>(heads_.size() * planes_ * stride_);
    if (data_.size() < size) data_.resize(size);
  }

  template <class Body>
  void for_table_entries(float* table, int64_t bins, int64_t all_heads, Body&& body) {
    for (int64_t h = heads_.begin; h < heads_.end; ++h) {
      for (int64_t plane = 0; plane < planes_; ++plane) {
        const int64_t lanes = std::min<int64_t>(kLanes, width_ - plane * kLanes);
        for (int64_t bin = 0; bin < bins; ++bin) {
          float* packed = head(h).plane(plane) + bin * kLanes;
          float* entries = table + ((bin * all_heads + h) * width_ + plane * kLanes) * 3;
          for (int64_t c = 0; c < lanes; ++c) {
            for (int64_t axis = 0; axis < 3; ++axis) body(packed[axis * bins * kLanes + c], entries[c * 3 + axis]);
          }
        }
      }
    }
  }

  Span heads_;
  int64_t width_, planes_, stride_ = 0;
  Aligned<float> data_;
};

// The three position tables, or their gradients.
struct TablePlanes {
  TablePlanes(const sf_attention& problem, const sf_tables& tables, Span heads)
      : query(heads, problem.q.width), key(heads, problem.q.width), value(heads, problem.v.width) {
    query.load_table(tables.query, problem.num_bins, problem.pattern.num_heads);
    key.load_table(tables.key, problem.num_bins, problem.pattern.num_heads);
    value.load_table(tables.value, problem.num_bins, problem.pattern.num_heads);
  }

  Planes query, key, value;
};

}  // namespace sf
