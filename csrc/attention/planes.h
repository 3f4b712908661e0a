// The working layout of rows. A head's channels are cut into planes of 16, and a plane holds one Vec per
// row, so that the same loops serve every head size and each works on a few kilobytes. Matrix products want whole rows
// instead, which is the other layout.
#pragma once

#include "attention/tiles.h"
#include "common/matrix.h"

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

enum class Layout { kPlanes, kRows };

class Planes {
 public:
  Planes(Span heads, int64_t width, Layout layout = Layout::kPlanes)
      : heads_(heads), width_(width), planes_(vecs_for(width)), layout_(layout) {}

  HeadPlanes head(int64_t head) { return {data_.data() + (head - heads_.begin) * head_size_, planes_, stride_}; }
  Target rows(int64_t index) { return {head(index).data, row_size_, width_}; }  // with Layout::kRows

  // Leaves the contents undefined.
  void resize(int64_t rows) {
    // An odd number of cache lines keeps a row's planes in different cache sets.
    const int64_t plane_size = (rows | 1) * kLanes;
    head_size_ = planes_ * plane_size;
    stride_ = layout_ == Layout::kRows ? kLanes : plane_size;
    row_size_ = layout_ == Layout::kRows ? planes_ * kLanes : kLanes;
    const size_t size = static_cast<size_t>(heads_.size() * head_size_);
    if (data_.size() < size) data_.resize(size);
  }

  void reset_to_zeros(int64_t rows) {
    resize(rows);
    std::fill_n(data_.data(), heads_.size() * head_size_, 0.0f);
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
    const int64_t width = width_, stride = stride_, head_size = head_size_, head_stride = rows.head_stride;
    if (width == 0) return;
    float* first = data_.data() + i * row_size_;
    float* unpacked = head_of(rows, row, heads_.begin);
    for (int64_t head = heads_.begin, end = heads_.end; head < end; ++head, first += head_size, unpacked += head_stride) {
      if (width == kLanes) {
        body(first, unpacked, int64_t{kLanes}, head);
      } else {
        float* packed = first;
        for (int64_t c = 0; c < width; c += kLanes, packed += stride) body(packed, unpacked + c, width - c, head);
      }
    }
  }

 private:
  Span heads_;
  int64_t width_, planes_, stride_ = 0, row_size_ = 0, head_size_ = 0;
  Layout layout_;
  Aligned<float> data_;
};

}  // namespace sf
