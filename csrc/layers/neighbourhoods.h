// Threading for layers that read lists of neighbours.
#pragma once

#include "common/parallel.h"
#include "layers/api.h"
#include "common/matrix.h"

namespace sf {

constexpr int64_t kTargetGrain = 256;

struct RowRange {
  int64_t begin, end;

  bool holds(int64_t row) const { return static_cast<uint64_t>(row - begin) < static_cast<uint64_t>(end - begin); }
};

// Zeroes the sources' gradient and runs body(target, owned) for every target in order. Each worker sees all targets
// but adds only to the rows that it owns, so sums need no locks and do not depend on the number of threads.
template <class Body>
void scatter_to_sources(const sf_neighbourhoods& lists, float* grad_features, int64_t threads, Body&& body) {
  const int64_t workers = std::clamp<int64_t>(lists.sources / kTargetGrain, 1, threads);
  parallel_workers(workers, [&](int64_t worker) {
    const RowRange owned{lists.sources * worker / workers, lists.sources * (worker + 1) / workers};
    std::fill(grad_features + owned.begin * lists.channels, grad_features + owned.end * lists.channels, 0.0f);
    for (int64_t target = 0; target < lists.targets; ++target) {
      const int32_t* rows = lists.rows + target * lists.k;
      if (std::any_of(rows, rows + lists.k, [&](int32_t row) { return owned.holds(row); })) body(target, owned);
    }
  });
}

}  // namespace sf
