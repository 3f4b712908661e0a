// The gathering half of a kernel point convolution. A vector holds one neighbour's influence on all kernel points.
#include <cmath>

#include "common/errors.h"
#include "layers/neighbourhoods.h"

namespace sf {
namespace {

class Kernel {
 public:
  Kernel(const float* xyz, const float* kernel_points, int64_t points, double reach)
      : xyz_(xyz), inverse_reach_(static_cast<float>(1 / reach)) {
    require(points <= kLanes, "a convolution takes at most 16 kernel points");
    for (int64_t i = 0; i < 3 * points; ++i) points_[i % 3][i / 3] = kernel_points[i];
  }

  SF_INLINE Vec influence(int64_t centre, int64_t neighbour) const {
    Vec squares = Vec::all(0.0f);
    for (int axis = 0; axis < 3; ++axis) {
      const Vec along = Vec::all(xyz_[3 * neighbour + axis] - xyz_[3 * centre + axis]) - Vec::load(points_[axis]);
      squares = fma(along, along, squares);
    }
    float distances[kLanes];
    squares.store(distances);
    for (float& distance : distances) distance = std::sqrt(distance);
    return max(Vec::all(0.0f), fma(Vec::load(distances), Vec::all(-inverse_reach_), Vec::all(1.0f)));
  }

 private:
  const float* xyz_;
  float inverse_reach_;
  float points_[3][kLanes] = {};
};

struct Neighbour {
  Vec influence;
  const float* features;
};

// Several channels at once, so that their sums do not wait for each other.
template <int Channels>
SF_INLINE int64_t sum_channels(const Neighbour* neighbours, int64_t count, int64_t first, int64_t channels,
                               int64_t points, float* out) {
  for (; first + Channels <= channels; first += Channels) {
    Vec sums[Channels];
    for (Vec& total : sums) total = Vec::all(0.0f);
    for (const Neighbour* next = neighbours; next != neighbours + count; ++next) {
      for (int c = 0; c < Channels; ++c) sums[c] = fma(Vec::all(next->features[first + c]), next->influence, sums[c]);
    }
    for (int c = 0; c < Channels; ++c) sums[c].store(out + (first + c) * points, points);
  }
  return first;
}

}  // namespace
}  // namespace sf

int sf_kernel_point_sums(const sf_neighbourhoods* lists, const float* features, const float* xyz,
                         const float* kernel_points, int64_t points, double reach, float* out, int64_t threads) {
  return sf::guarded([&] {
    const sf::Kernel kernel(xyz, kernel_points, points, reach);
    const int64_t k = lists->k, channels = lists->channels;
    const sf::RowRange sources{0, lists->sources};
    sf::parallel_for(lists->targets, sf::kTargetGrain, threads, [&](int64_t begin, int64_t end) {
      sf::Aligned<sf::Neighbour> neighbours(k);
      for (int64_t target = begin; target < end; ++target) {
        int64_t count = 0;
        for (int64_t entry = target * k; entry < target * k + k; ++entry) {
          const int64_t row = lists->rows[entry];
          if (sources.holds(row)) neighbours[count++] = {kernel.influence(target, row), features + row * channels};
        }
        float* sums = out + target * channels * points;
        const int64_t done = sf::sum_channels<3>(neighbours.data(), count, 0, channels, points, sums);
        sf::sum_channels<1>(neighbours.data(), count, done, channels, points, sums);
      }
    });
  });
}

int sf_kernel_point_sums_backward(const sf_neighbourhoods* lists, const float* grad_out, const float* xyz,
                                  const float* kernel_points, int64_t points, double reach, float* grad_features,
                                  int64_t threads) {
  return sf::guarded([&] {
    using sf::Vec;
    const sf::Kernel kernel(xyz, kernel_points, points, reach);
    const int64_t k = lists->k, channels = lists->channels;
    sf::scatter_to_sources(*lists, grad_features, threads, [&](int64_t target, sf::RowRange owned) {
      for (int64_t entry = target * k; entry < target * k + k; ++entry) {
        const int64_t row = lists->rows[entry];
        if (!owned.holds(row)) continue;
        const Vec influence = kernel.influence(target, row);
        for (int64_t c = 0; c < channels; ++c) {
          const Vec grad_sums = Vec::load(grad_out + (target * channels + c) * points, points);
          grad_features[row * channels + c] += sum(grad_sums * influence);
        }
      }
    });
  });
}
