#include "common/blocks.h"

namespace sf {
namespace {

// The blocks of the operands that stay in the cache.
constexpr int64_t kCacheRows = 48, kCacheDepth = 384;

template <int Vectors>
SF_NOINLINE void store_strip(float* out, int64_t stride, const float* start, int64_t start_stride, const Left& left,
                             const Right& right, int64_t rows, int64_t depth) {
  // Adding the start last hides its cache misses behind the next block, and keeps long sums accurate.
  multiply_strip<Vectors>(left, right, rows, depth, [&](int64_t row, int v, Vec sum) SF_INLINE_LAMBDA {
    if (start) sum += Vec::load(start + row * start_stride + v * kLanes);
    sum.store(out + row * stride + v * kLanes);
  });
}

}  // namespace

void multiply(const Target& out, Start start, const Left& left, const Right& right, int64_t rows, int64_t depth) {
  for (int64_t row = 0; row < rows; row += kCacheRows) {
    for (int64_t k = 0; k < depth; k += kCacheDepth) {
      const Left part{left.data + row * left.row_stride + k * left.depth_stride, left.row_stride, left.depth_stride};
      for_strips(out.columns, [&](auto size, int64_t vector) {
        Start added = k ? out.start() : start;
        if (added.data) added.data += row * added.row_stride + vector * kLanes;
        store_strip<decltype(size)::value>(out.row(row) + vector * kLanes, out.stride, added.data, added.row_stride,
                                           part, right.from(k, vector), std::min(kCacheRows, rows - row),
                                           std::min(kCacheDepth, depth - k));
      });
    }
  }
}

void transpose(const float* source, int64_t source_stride, int64_t rows, int64_t columns, float* target,
               int64_t target_stride) {
  const int64_t whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (int64_t c = 0; c < whole_columns; c += 4) {
    for (int64_t i = 0; i < whole_rows; i += 4) {
      const auto in = [&](int row) { return read_as<Four>(source + (i + row) * source_stride + c); };
      const auto out = [&](int row, Four four) { write_to(target + (c + row) * target_stride + i, four); };
      const auto low = [](Four x, Four y) { return Four{x[0], y[0], x[1], y[1]}; };
      const auto high = [](Four x, Four y) { return Four{x[2], y[2], x[3], y[3]}; };
      const Four p = low(in(0), in(2)), q = low(in(1), in(3)), r = high(in(0), in(2)), s = high(in(1), in(3));
      out(0, low(p, q)), out(1, high(p, q)), out(2, low(r, s)), out(3, high(r, s));
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t c = i < whole_rows ? whole_columns : 0; c < columns; ++c) {
      target[c * target_stride + i] = source[i * source_stride + c];
    }
  }
}

void Matrix::load(const float* source, int64_t rows, const float* scales) {
  for (int64_t i = 0; i < rows; ++i, source += columns) {
    const Vec scale = Vec::all(scales ? scales[i] : 1.0f);
    float* target = row(i);
    for_vectors(columns, [&](int64_t c, int64_t lanes) { (Vec::load(source + c, lanes) * scale).store(target + c); });
  }
}

void Packed::load(const Left& matrix, int64_t depth, int64_t columns) {
  depth_ = depth;
  data_.resize(static_cast<size_t>(depth * round_to_lanes(columns)));
  if (matrix.depth_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      for_vectors(columns, [&](int64_t column, int64_t lanes) {
        float* target = data_.data() + column * depth + k * kLanes;
        Vec::load(matrix.data + k * matrix.row_stride + column, lanes).store(target);
      });
    }
    return;
  }
  for_vectors(columns, [&](int64_t column, int64_t lanes) {
    float* strip = data_.data() + column * depth;
    if (lanes < kLanes) std::fill_n(strip, depth * kLanes, 0.0f);
    transpose(matrix.data + column * matrix.depth_stride, matrix.depth_stride, lanes, depth, strip, kLanes);
  });
}

}  // namespace sf
