// The heart of every matrix product: a block of the result that stays in registers while the operands stream past.
#pragma once

#include <type_traits>

#include "common/matrix.h"

#if defined(_MSC_VER)
#define SF_UNROLL_TWICE
#else
#define SF_UNROLL_TWICE _Pragma("GCC unroll 2")
#endif

namespace sf {

constexpr int kBlockVectors = kRegisterVecs >= 32 ? 3 : 1;
constexpr int kBlockRows = kRegisterVecs >= 32 ? 8 : kRegisterVecs >= 8 ? 6 : 3;

// Calls finish(i, v, sum) with vector v of left_row(i) x right. Each sum runs over the depth in order, so that an
// entry of a product never depends on the block that it falls into.
template <int Rows, int Vectors, class LeftRow, class Finish>
SF_INLINE void multiply_block(LeftRow&& left_row, int64_t left_step, Right right, int64_t depth, Finish&& finish) {
  Vec sums[Rows][Vectors];
  const float* left[Rows];
  for (int i = 0; i < Rows; ++i) {
    left[i] = left_row(i);
    for (int v = 0; v < Vectors; ++v) sums[i][v] = Vec::all(0.0f);
  }
  SF_UNROLL_TWICE for (int64_t k = 0; k < depth; ++k) {
    Vec columns[Vectors];
    const float* row = right.data + k * right.depth_stride;
    for (int v = 0; v < Vectors; ++v) columns[v] = Vec::load(row + v * right.vector_stride);
    for (int i = 0; i < Rows; ++i) {
      const Vec factor = Vec::all(left[i][k * left_step]);
      for (int v = 0; v < Vectors; ++v) sums[i][v] = fma(factor, columns[v], sums[i][v]);
    }
  }
  SF_UNROLL for (int i = 0; i < Rows; ++i) {
    SF_UNROLL for (int v = 0; v < Vectors; ++v) finish(i, v, sums[i][v]);
  }
}

// Cuts first..end into the fewest pieces of at most Most, and calls body(size as a type, begin) for each. They are
// nearly equal, because a small block waits for the latency of its few sums.
template <int Most, class Body>
SF_INLINE void for_pieces(int64_t first, int64_t end, Body&& body) {
  const int64_t count = end - first, pieces = (count + Most - 1) / Most;
  for (int64_t full = count - pieces * (Most - 1); full > 0; --full, first += Most) {
    body(std::integral_constant<int, Most>{}, first);
  }
  if constexpr (Most > 1) {
    if (first < end) for_pieces<Most - 1>(first, end, body);
  }
}

// Calls finish(row, v, sum) with vector v of every row of left x right, which is `Vectors` wide.
template <int Vectors, class Finish>
SF_INLINE void multiply_strip(Left left, Right right, int64_t rows, int64_t depth, Finish&& finish) {
  for_pieces<kBlockRows>(0, rows, [&](auto size, int64_t row) SF_INLINE_LAMBDA {
    const auto left_row = [&](int i) SF_INLINE_LAMBDA { return left.data + (row + i) * left.row_stride; };
    const auto finish_row = [&](int i, int v, Vec sum) SF_INLINE_LAMBDA { finish(row + i, v, sum); };
    multiply_block<decltype(size)::value, Vectors>(left_row, left.depth_stride, right, depth, finish_row);
  });
}

// Calls body(vectors as a type, first vector) for the strips of a matrix.
template <class Body>
SF_INLINE void for_strips(int64_t columns, Body&& body) {
  for_pieces<kBlockVectors>(0, vecs_for(columns), body);
}

}  // namespace sf
