// What follows from each point's nearest neighbours: a plane, and the patch of its label.
#include <cmath>
#include <limits>
#include <numeric>

#include "common/errors.h"
#include "common/parallel.h"
#include "geometry/api.h"

namespace sf {
namespace {

// Points come last in every array, a batch at a time, so that the compiler vectorises across them.
constexpr int kBatch = 32;
constexpr int kSquarings = 6;
constexpr double kRidge[3] = {2e-6, 2e-6, 1e-6};

using Matrices = double[3][3][kBatch];

double trace(const Matrices& matrix, int p) { return matrix[0][0][p] + matrix[1][1][p] + matrix[2][2][p]; }

// `patch` [k, 3, kBatch] holds the neighbours as seen from their point.
void moments(const float* patch, int64_t k, float (&centroid)[3][kBatch], Matrices& covariance) {
  for (int a = 0; a < 3; ++a) {
    float sum[kBatch] = {};
    for (int64_t n = 0; n < k; ++n) {
      for (int p = 0; p < kBatch; ++p) sum[p] += patch[(3 * n + a) * kBatch + p];
    }
    for (int p = 0; p < kBatch; ++p) centroid[a][p] = sum[p] / static_cast<float>(k);
    for (int b = 0; b <= a; ++b) {
      std::fill_n(sum, kBatch, 0.0f);
      for (int64_t n = 0; n < k; ++n) {
        const float *u = patch + (3 * n + a) * kBatch, *v = patch + (3 * n + b) * kBatch;
        for (int p = 0; p < kBatch; ++p) sum[p] += (u[p] - centroid[a][p]) * (v[p] - centroid[b][p]);
      }
      for (int p = 0; p < kBatch; ++p) covariance[a][b][p] = covariance[b][a][p] = sum[p] / static_cast<double>(k);
    }
  }
}

// A high power of the adjugate, whose rows all point along the thinnest direction.
void adjugate_power(const Matrices& covariance, Matrices& power) {
  Matrices m;
  double scale[kBatch];
  for (int p = 0; p < kBatch; ++p) scale[p] = 1 / std::max(trace(covariance, p), std::numeric_limits<double>::min());
  for (int a = 0; a < 3; ++a) {
    for (int b = 0; b < 3; ++b) {
      for (int p = 0; p < kBatch; ++p) m[a][b][p] = covariance[a][b][p] * scale[p] + (a == b ? kRidge[a] : 0);
    }
  }
  for (int a = 0; a < 3; ++a) {
    for (int b = 0; b < 3; ++b) {
      const int a1 = (a + 1) % 3, a2 = (a + 2) % 3, b1 = (b + 1) % 3, b2 = (b + 2) % 3;
      for (int p = 0; p < kBatch; ++p) power[a][b][p] = m[a1][b1][p] * m[a2][b2][p] - m[a1][b2][p] * m[a2][b1][p];
    }
  }
  for (int turn = 0; turn < kSquarings; ++turn) {
    for (int p = 0; p < kBatch; ++p) scale[p] = 1 / trace(power, p);
    for (int a = 0; a < 3; ++a) {
      for (int b = 0; b < 3; ++b) {
        for (int p = 0; p < kBatch; ++p) m[a][b][p] = power[a][b][p] * scale[p];
      }
    }
    for (int a = 0; a < 3; ++a) {
      for (int b = 0; b < 3; ++b) {
        for (int p = 0; p < kBatch; ++p) {
          power[a][b][p] = m[a][0][p] * m[0][b][p] + m[a][1][p] * m[1][b][p] + m[a][2][p] * m[2][b][p];
        }
      }
    }
  }
}

// Fills the rows from `first` up to at most `first + kBatch`.
void fit_batch(const float* xyz, const int32_t* neighbours, int64_t count, int64_t k, int64_t first, float* patch,
               float* planes) {
  for (int p = 0; p < kBatch; ++p) {
    const int64_t row = std::min(first + p, count - 1);
    for (int64_t n = 0; n < k; ++n) {
      const float* other = xyz + 3 * int64_t{neighbours[row * k + n]};
      for (int a = 0; a < 3; ++a) patch[(3 * n + a) * kBatch + p] = other[a] - xyz[3 * row + a];
    }
  }
  float centroid[3][kBatch];
  Matrices covariance, power;
  moments(patch, k, centroid, covariance);
  adjugate_power(covariance, power);
  for (int p = 0; p < std::min<int64_t>(kBatch, count - first); ++p) {
    int best = power[1][1][p] > power[0][0][p];
    best = power[2][2][p] > power[best][best][p] ? 2 : best;
    const double x = power[best][0][p], y = power[best][1][p], z = power[best][2][p];
    const double scale = 1 / std::copysign(std::sqrt(x * x + y * y + z * z), z);
    const double normal[3] = {x * scale, y * scale, z * scale};
    float* plane = planes + 6 * (first + p);
    double offset = 0, variance = 0;
    for (int a = 0; a < 3; ++a) {
      plane[a] = static_cast<float>(normal[a]);
      offset -= centroid[a][p] * normal[a];
      for (int b = 0; b < 3; ++b) variance += normal[a] * covariance[a][b][p] * normal[b];
    }
    plane[3] = static_cast<float>(offset);
    plane[4] = static_cast<float>(std::sqrt(std::max(variance, 0.0)));
    plane[5] = static_cast<float>(std::sqrt(trace(covariance, p)));
  }
}

int64_t root_of(int64_t* parents, int64_t row) {
  while (parents[row] != row) row = parents[row] = parents[parents[row]];
  return row;
}

}  // namespace
}  // namespace sf

int sf_fit_planes(const float* xyz, const int32_t* neighbours, int64_t count, int64_t k, float* planes,
                  int64_t threads) {
  return sf::guarded([&] {
    sf::parallel_for(count, 32 * sf::kBatch, threads, [&](int64_t begin, int64_t end) {
      std::vector<float> patch(3 * k * sf::kBatch);
      for (int64_t first = begin; first < end; first += sf::kBatch) {
        sf::fit_batch(xyz, neighbours, count, k, first, patch.data(), planes);
      }
    });
  });
}

int sf_patches(const int32_t* neighbours, const int64_t* labels, int64_t count, int64_t k, int64_t* patches) {
  return sf::guarded([&] {
    std::iota(patches, patches + count, int64_t{0});
    for (int64_t row = 0; row < count; ++row) {
      int64_t root = sf::root_of(patches, row);
      for (const int32_t* other = neighbours + row * k; other < neighbours + (row + 1) * k; ++other) {
        if (patches[*other] == root || labels[*other] != labels[row]) continue;
        const int64_t joined = sf::root_of(patches, *other);
        patches[std::max(root, joined)] = std::min(root, joined);
        root = std::min(root, joined);
      }
    }
    // A parent never lies after its row, so it is final by the time that it is read.
    for (int64_t row = 0; row < count; ++row) patches[row] = patches[patches[row]];
  });
}
