// Matrix products on operands that fit in the cache.
#pragma once

#include <algorithm>

#include "common/simd.h"

namespace sf {

// Calls body(column, lanes) for each vector of a row; only the last has fewer than sixteen lanes.
template <class Body>
SF_INLINE void for_vectors(int64_t columns, Body&& body) {
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) body(column, int64_t{kLanes});
  if (column < columns) body(column, columns - column);
}

SF_INLINE void copy_row(const float* padded, int64_t columns, float* target) {
  for_vectors(columns, [&](int64_t c, int64_t lanes) { Vec::load(padded + c).store(target + c, lanes); });
}

SF_INLINE void pad_row(const float* source, int64_t columns, float* padded) {
  for_vectors(columns, [&](int64_t c, int64_t lanes) { Vec::load(source + c, lanes).store(padded + c); });
}

// The left side of a product, read one number at a time.
struct Left {
  const float* data;
  int64_t row_stride, depth_stride;

  Left transposed() const { return {data, depth_stride, row_stride}; }
};

// The right side of a product, read a whole vector at a time.
struct Right {
  const float* data;
  int64_t depth_stride, vector_stride;

  Right from(int64_t depth, int64_t vector) const {
    return {data + depth * depth_stride + vector * vector_stride, depth_stride, vector_stride};
  }
};

// What a product is added to: a matrix, one row for all (stride 0), or nothing (null).
struct Start {
  const float* data = nullptr;
  int64_t row_stride = 0;
};

// Where a product goes. Its rows have room for whole vectors.
struct Target {
  float* data;
  int64_t stride, columns;

  float* row(int64_t index) const { return data + index * stride; }
  Left left() const { return {data, stride, 1}; }
  Right right() const { return {data, stride, kLanes}; }
  Start start() const { return {data, stride}; }
};

// Rows padded with zeros to an odd number of vectors, so that a column does not crowd into a few cache sets.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns)
      : columns(columns), stride((vecs_for(columns) | 1) * kLanes), data_(columns ? rows * stride : 0) {}

  float* row(int64_t index) { return data_.data() + index * stride; }
  const float* row(int64_t index) const { return data_.data() + index * stride; }
  Left left() const { return {row(0), stride, 1}; }
  Right right() const { return {row(0), stride, kLanes}; }
  Start start() const { return {row(0), stride}; }
  operator Target() { return {row(0), stride, columns}; }

  // Copies contiguous rows in, each times its scale if there is one.
  void load(const float* source, int64_t rows, const float* scales = nullptr);

  const int64_t columns, stride;

 private:
  Aligned<float> data_;
};

// A [depth, columns] matrix stored as strips one vector wide, so that a product reads it in order.
class Packed {
 public:
  // One of the two strides of `matrix` must be 1.
  void load(const Left& matrix, int64_t depth, int64_t columns);
  Right right() const { return {data_.data(), kLanes, depth_ * kLanes}; }

 private:
  int64_t depth_ = 0;
  Aligned<float> data_;
};

// The first `rows` rows of out = start + left [rows, depth] x right [depth, out.columns].
void multiply(const Target& out, Start start, const Left& left, const Right& right, int64_t rows, int64_t depth);

// target [columns, rows] = source [rows, columns].
void transpose(const float* source, int64_t source_stride, int64_t rows, int64_t columns, float* target,
               int64_t target_stride);

}  // namespace sf
