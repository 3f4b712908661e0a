// Weighted sums and maxima over lists of neighbours, without gathering them first.
#include "common/errors.h"
#include "layers/neighbourhoods.h"

using sf::RowRange;
using sf::Vec;

int sf_neighbour_sum(const sf_neighbourhoods* lists, const float* features, const float* weights, float* out,
                     int64_t threads) {
  return sf::guarded([&] {
    const int64_t k = lists->k, channels = lists->channels;
    const RowRange sources{0, lists->sources};
    sf::parallel_for(lists->targets, sf::kTargetGrain, threads, [&](int64_t begin, int64_t end) {
      for (int64_t target = begin; target < end; ++target) {
        sf::for_vectors(channels, [&](int64_t c, int64_t lanes) {
          Vec total = Vec::all(0.0f);
          for (int64_t entry = target * k; entry < target * k + k; ++entry) {
            const int64_t row = lists->rows[entry];
            if (!sources.holds(row)) continue;
            total = fma(Vec::load(features + row * channels + c, lanes), Vec::all(weights[entry]), total);
          }
          total.store(out + target * channels + c, lanes);
        });
      }
    });
  });
}

int sf_neighbour_sum_backward(const sf_neighbourhoods* lists, const float* grad_out, const float* weights,
                              float* grad_features, int64_t threads) {
  return sf::guarded([&] {
    const int64_t k = lists->k, channels = lists->channels;
    sf::scatter_to_sources(*lists, grad_features, threads, [&](int64_t target, RowRange owned) {
      for (int64_t entry = target * k; entry < target * k + k; ++entry) {
        if (!owned.holds(lists->rows[entry])) continue;
        float* grad = grad_features + lists->rows[entry] * channels;
        const Vec weight = Vec::all(weights[entry]);
        sf::for_vectors(channels, [&](int64_t c, int64_t lanes) {
          const Vec share = Vec::load(grad_out + target * channels + c, lanes);
          fma(share, weight, Vec::load(grad + c, lanes)).store(grad + c, lanes);
        });
      }
    });
  });
}

int sf_neighbour_max(const sf_neighbourhoods* lists, const float* features, float* out, uint8_t* winners,
                     int64_t threads) {
  return sf::guarded([&] {
    const int64_t k = lists->k, channels = lists->channels;
    sf::require(k <= 256, "a maximum takes at most 256 neighbours");
    const RowRange sources{0, lists->sources};
    sf::parallel_for(lists->targets, sf::kTargetGrain, threads, [&](int64_t begin, int64_t end) {
      for (int64_t target = begin; target < end; ++target) {
        sf::for_vectors(channels, [&](int64_t c, int64_t lanes) {
          const Vec lowest = Vec::all(-sf::kInfinity);
          Vec best = lowest, best_place = Vec::all(0.0f), any_nan = Vec::all(0.0f);
          for (int64_t place = 0; place < k; ++place) {
            const int64_t row = lists->rows[target * k + place];
            if (!sources.holds(row)) continue;
            const Vec value = Vec::load(features + row * channels + c, lanes);
            best_place = select(less(best, value), Vec::all(static_cast<float>(place)), best_place);
            best = max(value, best);
            any_nan += min(lowest, value);  // -inf, unless the value is NaN
          }
          max(best, min(lowest, any_nan)).store(out + target * channels + c, lanes);
          int32_t places[sf::kLanes];
          best_place.store_int(places);
          for (int64_t i = 0; i < lanes; ++i) winners[target * channels + c + i] = static_cast<uint8_t>(places[i]);
        });
      }
    });
  });
}

int sf_neighbour_max_backward(const sf_neighbourhoods* lists, const float* grad_out, const uint8_t* winners,
                              float* grad_features, int64_t threads) {
  return sf::guarded([&] {
    const int64_t k = lists->k, channels = lists->channels;
    sf::scatter_to_sources(*lists, grad_features, threads, [&](int64_t target, RowRange owned) {
      for (int64_t c = 0; c < channels; ++c) {
        const int64_t row = lists->rows[target * k + winners[target * channels + c]];
        if (owned.holds(row)) grad_features[row * channels + c] += grad_out[target * channels + c];
      }
    });
  });
}
