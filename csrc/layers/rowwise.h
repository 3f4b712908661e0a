// LayerNorm, GELU and sums on the rows of a tile.
#pragma once

#include <cmath>

#include "common/matrix.h"

namespace sf {

constexpr float kNormEpsilon = 1e-5f;

// Writes (x - mean) / deviation, with zeros in the padding, and returns 1 / deviation.
SF_INLINE float standardise(const float* x, int64_t columns, float* out) {
  const float share = 1.0f / static_cast<float>(columns);
  Vec total = Vec::all(0.0f), squares = Vec::all(0.0f);
  for_vectors(columns, [&](int64_t c, int64_t lanes) { total += Vec::load(x + c, lanes); });
  const Vec mean = Vec::all(sum(total) * share);
  for_vectors(columns, [&](int64_t c, int64_t lanes) {
    Vec centred = Vec::load(x + c, lanes) - mean;
    if (lanes < kLanes) centred = select(first_lanes(lanes), centred, Vec::all(0.0f));
    squares = fma(centred, centred, squares);
    centred.store(out + c);
  });
  const float inverse = 1.0f / std::sqrt(sum(squares) * share + kNormEpsilon);
  for (int64_t c = 0; c < columns; c += kLanes) (Vec::load(out + c) * Vec::all(inverse)).store(out + c);
  return inverse;
}

// out = x * weight + bias, on padded rows.
SF_INLINE void apply_affine(const float* x, const Matrix& weight, const Matrix& bias, float* out) {
  const float *weights = weight.row(0), *biases = bias.row(0);
  for (int64_t c = 0, columns = weight.columns; c < columns; c += kLanes) {
    fma(Vec::load(x + c), Vec::load(weights + c), Vec::load(biases + c)).store(out + c);
  }
}

// Turns the gradient of a standardised row, in place, into that of the row itself.
SF_INLINE void standardise_backward(float* grad, const float* standard, float inverse, int64_t columns) {
  Vec total = Vec::all(0.0f), along = Vec::all(0.0f);
  for (int64_t c = 0; c < columns; c += kLanes) {
    total += Vec::load(grad + c);
    along = fma(Vec::load(grad + c), Vec::load(standard + c), along);
  }
  const float share = 1.0f / static_cast<float>(columns);
  const Vec mean = Vec::all(sum(total) * share), slope = Vec::all(sum(along) * share);
  for (int64_t c = 0; c < columns; c += kLanes) {
    ((Vec::load(grad + c) - fma(Vec::load(standard + c), slope, mean)) * Vec::all(inverse)).store(grad + c);
  }
}

// x Phi(x) and its slope. The normal tail is Abramowitz and Stegun's 26.2.17, within 7.5e-8.
struct Gelu {
  Vec value, slope;

  SF_INLINE explicit Gelu(Vec x) {
    const Vec zero = Vec::all(0.0f), one = Vec::all(1.0f);
    const Vec size = min(Vec::all(8.0f), max(zero - x, x));  // Beyond 8 the tail is below 1e-15.
    const Vec density = exp(fma(size * size, Vec::all(-0.5f), Vec::all(-0.918938533f)));
    const Vec t = one / fma(size, Vec::all(0.2316419f), one);
    Vec series = Vec::all(1.330274429f);
    for (const float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
      series = fma(series, t, Vec::all(term));
    }
    const Vec tail = series * t * density;
    const Vec left_slope = tail - size * density;
    value = max(zero, x) - size * tail;
    slope = select(less(x, zero), left_slope, one - left_slope);
  }
};

// sums += the rows of `tile`, each times the same row of `factors` if there is one.
inline void add_rows(float* sums, const Target& tile, int64_t rows, const Matrix* factors = nullptr) {
  for (int64_t c = 0; c < tile.columns; c += kLanes) {
    Vec total = Vec::all(0.0f);
    for (int64_t i = 0; i < rows; ++i) {
      const Vec value = Vec::load(tile.row(i) + c);
      total += factors ? value * Vec::load(factors->row(i) + c) : value;
    }
    (Vec::load(sums + c) + total).store(sums + c);
  }
}

}  // namespace sf
