#include "layers/matrix.h"

namespace sf {
namespace {

// The block of the result that stays in registers, and the blocks of the operands that stay in the cache.
constexpr int kBlockVectors = kRegisterVecs >= 32 ? 3 : 1;
constexpr int kBlockRows = kRegisterVecs >= 32 ? 8 : kRegisterVecs >= 8 ? 6 : 3;
constexpr int64_t kCacheRows = 96, kCacheDepth = 384;

struct Block {
  float* out;
  int64_t out_stride;
  Start start;
  Left left;
  Right right;
  int64_t depth;

  void advance(int64_t rows, int64_t vectors) {
    out += rows * out_stride + vectors * kLanes;
    if (start.data) start.data += rows * start.row_stride + vectors * kLanes;
    left.data += rows * left.row_stride;
    right.data += vectors * right.vector_stride;
  }
};

template <int Rows, int Vectors>
SF_INLINE void multiply_block(const Block& block) {
  const auto [out, out_stride, start, left, right, depth] = block;
  Vec sums[Rows][Vectors];
  for (int i = 0; i < Rows; ++i) {
    for (int v = 0; v < Vectors; ++v) sums[i][v] = Vec::all(0.0f);
  }
  for (int64_t k = 0; k < depth; ++k) {
    Vec columns[Vectors];
    const float* row = right.data + k * right.depth_stride;
    for (int v = 0; v < Vectors; ++v) columns[v] = Vec::load(row + v * right.vector_stride);
    for (int i = 0; i < Rows; ++i) {
      const Vec factor = Vec::all(left.data[i * left.row_stride + k * left.depth_stride]);
      for (int v = 0; v < Vectors; ++v) sums[i][v] = fma(factor, columns[v], sums[i][v]);
    }
  }
  // Adding the start last hides its cache misses behind the next block, and keeps long sums accurate.
  for (int i = 0; i < Rows; ++i) {
    for (int v = 0; v < Vectors; ++v) {
      if (start.data) sums[i][v] += Vec::load(start.data + i * start.row_stride + v * kLanes);
      sums[i][v].store(out + i * out_stride + v * kLanes);
    }
  }
}

template <int Vectors, int Rows = kBlockRows>
void multiply_strip(Block block, int64_t rows) {
  for (; rows >= Rows; rows -= Rows) {
    multiply_block<Rows, Vectors>(block);
    if (rows > Rows) block.advance(Rows, 0);
  }
  if constexpr (Rows > 1) {
    if (rows > 0) multiply_strip<Vectors, Rows / 2>(block, rows);
  }
}

template <int Vectors = kBlockVectors>
void multiply_strips(Block block, int64_t rows, int64_t vectors) {
  // Four vectors go as two and two, since one alone would wait for its loads.
  for (; vectors >= Vectors && !(Vectors == 3 && vectors == 4); vectors -= Vectors) {
    multiply_strip<Vectors>(block, rows);
    if (vectors > Vectors) block.advance(0, Vectors);
  }
  if constexpr (Vectors > 1) {
    if (vectors > 0) multiply_strips<Vectors - 1>(block, rows, vectors);
  }
}

}  // namespace

void multiply(Tile& out, Start start, const Left& left, const Right& right, int64_t rows, int64_t depth) {
  for (int64_t row = 0; row < rows; row += kCacheRows) {
    for (int64_t k = 0; k < depth; k += kCacheDepth) {
      Block block{out.row(0), out.stride, k ? out.start() : start, left, right, std::min(kCacheDepth, depth - k)};
      block.left.data += k * left.depth_stride;
      block.right.data += k * right.depth_stride;
      block.advance(row, 0);
      multiply_strips(block, std::min(kCacheRows, rows - row), vecs_for(out.columns));
    }
  }
}

void Tile::load(const float* source, int64_t rows, const float* scales) {
  for (int64_t i = 0; i < rows; ++i, source += columns) {
    const Vec scale = Vec::all(scales ? scales[i] : 1.0f);
    float* target = row(i);
    for_vectors(columns, [&](int64_t c, int64_t lanes) { (Vec::load(source + c, lanes) * scale).store(target + c); });
  }
}

Packed::Packed(const Left& matrix, int64_t depth, int64_t columns)
    : depth_(depth), data_(depth * round_to_lanes(columns)) {
  for_vectors(columns, [&](int64_t column, int64_t lanes) {
    for (int64_t k = 0; k < depth; ++k) {
      const float* source = matrix.data + k * matrix.row_stride + column * matrix.depth_stride;
      float* target = data_.data() + column * depth + k * kLanes;
      if (matrix.depth_stride == 1) {
        Vec::load(source, lanes).store(target);
      } else {
        for (int64_t i = 0; i < lanes; ++i) target[i] = source[i * matrix.depth_stride];
      }
    }
  });
}

}  // namespace sf
