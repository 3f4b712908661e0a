// The inner loops. Each is one pass over a block's pairs for one head, with channels in the lanes. Whole-block passes
// keep few tables in the first-level cache at a time and let the processor overlap the work of successive queries.
#pragma once

#include "attention/pair_list.h"
#include "attention/tables.h"

namespace sf {

// A pair's three rows of one plane of the tables.
struct PairBins {
  float *x, *y, *z;

  template <class Queries>
  SF_INLINE PairBins(float* plane, const Queries& queries, int r, int64_t p)
      : x(row_of(plane, queries.bin(r, p, 0))),
        y(row_of(plane, queries.bin(r, p, 1)) + kAxis),
        z(row_of(plane, queries.bin(r, p, 2)) + 2 * kAxis) {}

  SF_INLINE Vec plus(int table, Vec value) const {
    return value + Vec::load(x + table) + Vec::load(y + table) + Vec::load(z + table);
  }

  SF_INLINE void add_gradient(int table, Vec value) const {
    add_to(x + table + kGradient, value), add_to(y + table + kGradient, value), add_to(z + table + kGradient, value);
  }
};

// One plane's share of a dot product for each pair. products(queries, their Vecs of `a`, p, terms) writes a Vec for
// each query's pair p, whose lanes are summed here, four pairs at a time.
template <class Products>
SF_NOINLINE void dot_pairs(PairList& pairs, const float* a, float* out, Products products) {
  pairs.for_queries<2>([&](const auto queries) SF_INLINE_LAMBDA {
    constexpr int kSize = decltype(queries)::kSize, kKeys = 4 / kSize;
    Vec left[kSize], terms[4];
    SF_UNROLL for (int r = 0; r < kSize; ++r) left[r] = Vec::load(queries.in(a, r));
    const auto visit = [&](int64_t p, int64_t keys) SF_INLINE_LAMBDA {
      SF_UNROLL for (int j = 0; j < kKeys; ++j) {
        if (j < keys) {
          products(queries, left, p + j, terms + j * kSize);
        } else {
          SF_UNROLL for (int r = 0; r < kSize; ++r) terms[j * kSize + r] = Vec::all(0.0f);
        }
      }
      if constexpr (kSize == 1) {
        write_to(out + queries.at(0, p), sums(terms[0], terms[1], terms[2], terms[3]));
      } else {
        float four[4];
        write_to(four, sums(terms[0], terms[2], terms[1], terms[3]));
        SF_UNROLL for (int r = 0; r < 2; ++r) std::memcpy(out + queries.at(r, p), four + 2 * r, 2 * sizeof(float));
      }
    };
    int64_t p = 0;
    for (; p + kKeys <= queries.row.count; p += kKeys) visit(p, kKeys);
    if (p < queries.row.count) visit(p, queries.row.count - p);
  });
}

// Calls dot(plane, buffer) for each plane and leaves the sum of the buffers in `out`.
template <class Dot>
void sum_planes(PairList& pairs, int64_t planes, float* out, Dot&& dot) {
  if (planes == 0) return pairs.for_vecs([&](int64_t, int64_t at) { Vec::all(0.0f).store(out + at); });
  dot(0, out);
  for (int64_t plane = 1; plane < planes; ++plane) {
    float* share = pairs.fit(pairs.spare);
    dot(plane, share);
    pairs.for_vecs([&](int64_t, int64_t at) { add_to(out + at, Vec::load(share + at)); });
  }
}

// q_i . k_j, and with kTables q_i . Tq + k_j . Tk too.
template <bool kTables>
void dot_logits(PairList& pairs, HeadPlanes q, HeadPlanes k, HeadPlanes tables, float* logits) {
  sum_planes(pairs, q.count, logits, [&](int64_t plane, float* out) {
    float *keys = k.plane(plane), *table = tables.plane(plane);
    const auto products = [=](const auto& queries, const Vec* query, int64_t p, Vec* terms) SF_INLINE_LAMBDA {
      const Vec key = Vec::load(row_of(keys, queries.key(p)));
      SF_UNROLL for (int r = 0; r < queries.kSize; ++r) {
        if constexpr (kTables) {
          // Half of the work goes to the units that add, and half to those that multiply.
          const PairBins bins(table, queries, r, p);
          Vec total = query[r] * Vec::load(bins.x + kQueryTable);
          total = fma(query[r], Vec::load(bins.y + kQueryTable), total);
          total = fma(query[r], Vec::load(bins.z + kQueryTable), total);
          terms[r] = fma(key, bins.plus(kKeyTable, query[r]), total);
        } else {
          terms[r] = query[r] * key;
        }
      }
    };
    dot_pairs(pairs, q.plane(plane), out, products);
  });
}

// sums_i += sum over j of weights(i, j) (b_j + Tv(i, j)) in one plane; the value table is left out without kTable.
template <bool kTable>
SF_NOINLINE void sum_over_keys(PairList& pairs, const float* weights, const float* b, float* tables, float* sums) {
  pairs.for_queries<kRegisterVecs >= 8 ? 4 : 2>([&](const auto queries) SF_INLINE_LAMBDA {
    constexpr int kSize = decltype(queries)::kSize;
    constexpr int kKeys = kSize == 1 ? 2 : 1;  // At least two chains hide the latency of the sum.
    Vec totals[kSize * kKeys];
    SF_UNROLL for (Vec& total : totals) total = Vec::all(0.0f);
    const auto add = [&](int64_t p, Vec* total) SF_INLINE_LAMBDA {
      const Vec shared = Vec::load(row_of(b, queries.key(p)));
      SF_UNROLL for (int r = 0; r < kSize; ++r) {
        Vec value = shared;
        if constexpr (kTable) value = PairBins(tables, queries, r, p).plus(kValueTable, shared);
        total[r] = fma(Vec::all(weights[queries.at(r, p)]), value, total[r]);
      }
    };
    int64_t p = 0;
    for (; p + kKeys <= queries.row.count; p += kKeys) {
      SF_UNROLL for (int j = 0; j < kKeys; ++j) add(p + j, totals + j);
    }
    if (kKeys > 1 && p < queries.row.count) add(p, totals);
    if constexpr (kSize == 1) totals[0] += totals[1];
    SF_UNROLL for (int r = 0; r < kSize; ++r) add_to(queries.in(sums, r), totals[r]);
  });
}

// The logits of one head. The forward and backward pass share this, so they agree to the bit.
inline void compute_logits(const sf_attention& problem, PairList& pairs, int64_t head, Planes& scaled_q, Planes& k,
                           Tables& tables, float* logits) {
  const auto dot = problem.num_bins ? dot_logits<true> : dot_logits<false>;
  dot(pairs, scaled_q.head(head), k.head(head), tables.head(head), logits);
  if (problem.bias) pairs.add_bias(problem, head, logits);
}

// Calls body(head) for each head that sees a pair of the block, with `pairs` listing them. Before the first, load().
template <class Load, class Body>
void for_visible_heads(const sf_attention& problem, const Tile& tile, Span keys, Span heads, PairList& pairs,
                       Load&& load, Body&& body) {
  bool loaded = false, visible = false;
  for (int64_t head = heads.begin; head < heads.end; ++head) {
    if (head == heads.begin || problem.mask_heads > 1) visible = pairs.list_visible(problem, tile, keys, head);
    if (!visible) continue;
    if (!loaded) load();
    loaded = true;
    body(head);
  }
}

}  // namespace sf
