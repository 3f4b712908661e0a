// The inner loops. Each is one pass over a block's pairs for one head, with channels in the lanes. Whole-block passes
// keep few tables in the first-level cache at a time and let the processor overlap the work of successive queries.
#pragma once

#include "attention/pair_list.h"
#include "attention/tables.h"

namespace sf {

// The sum of a pair's three rows of a table.
SF_INLINE Vec look_up(const float* table, const PairRow& row, int64_t p) {
  const auto on = [&](int axis) SF_INLINE_LAMBDA { return Vec::load(row_of(table, row.bin(axis, p))); };
  return on(0) + on(1) + on(2);
}

// Writes sum(product(p)) for each of `count` pairs, and `filler` in the rest of the last Vec.
template <class Product>
SF_INLINE void sum_products(int64_t count, float filler, float* out, Product&& product) {
  const auto four = [&](int64_t p) SF_INLINE_LAMBDA {
    return fold_four(product(p), product(p + 1), product(p + 2), product(p + 3));
  };
  int64_t p = 0;
  for (; p + kLanes <= count; p += kLanes) finish_sums(four(p), four(p + 4), four(p + 8), four(p + 12)).store(out + p);
  const int64_t left = count - p;
  if (left == 0) return;
  const FourSums a = four(p), b = left > 4 ? four(p + 4) : a, c = left > 8 ? four(p + 8) : a;
  const FourSums d = left > 12 ? four(p + 12) : a;
  select(first_lanes(left), finish_sums(a, b, c, d), Vec::all(filler)).store(out + p);
}

// The products that `dot_pairs` sums: a_i . b_j, a_i . (b_j + Tv), or a_i . (b_j + Tq) + b_j . Tk.
enum class Dot { kPlain, kValues, kLogits };

template <Dot kKind>
SF_NOINLINE void dot_pairs(const PairList& pairs, HeadPlanes a, HeadPlanes b, HeadPlanes tables, float filler, float* out) {
  const float* a_row = a.data;
  for (const PairRow row : pairs.rows()) {
    const auto product = [&](Vec left, int64_t plane, int64_t p) SF_INLINE_LAMBDA {
      const Vec right = Vec::load(row_of(b.plane(plane), row.key[p]));
      const auto rows = [&](int table) SF_INLINE_LAMBDA { return look_up(tables.plane(plane) + table, row, p); };
      if constexpr (kKind == Dot::kPlain) return left * right;
      if constexpr (kKind == Dot::kValues) return left * (right + rows(kValueTable));
      if constexpr (kKind == Dot::kLogits) return fma(right, rows(kKeyTable), left * (right + rows(kQueryTable)));
    };
    if (a.count == 1) {
      const Vec left = Vec::load(a_row);
      sum_products(row.count, filler, out + row.at, [&](int64_t p) SF_INLINE_LAMBDA { return product(left, 0, p); });
    } else {
      sum_products(row.count, filler, out + row.at, [&](int64_t p) SF_INLINE_LAMBDA {
        Vec total = Vec::all(0.0f);
        for (int64_t plane = 0; plane < a.count; ++plane) total += product(Vec::load(a_row + plane * a.stride), plane, p);
        return total;
      });
    }
    if (a.count) a_row += kLanes;
  }
}

// sums_i += sum over j of weights(i, j) (b_j + Tv(i, j)), where the value table is left out without kTable.
template <bool kTable>
void sum_over_keys(const PairList& pairs, const float* weights, HeadPlanes b, HeadPlanes table, HeadPlanes sums) {
  for (int64_t plane = 0; plane < b.count; ++plane) {
    const float *b_rows = b.plane(plane), *table_rows = kTable ? table.plane(plane) + kValueTable : nullptr;
    float* sum_row = sums.plane(plane);
    for (const PairRow row : pairs.rows()) {
      const auto add = [&](Vec total, int64_t p) SF_INLINE_LAMBDA {
        Vec value = Vec::load(row_of(b_rows, row.key[p]));
        if constexpr (kTable) value += look_up(table_rows, row, p);
        return fma(Vec::all(weights[row.at + p]), value, total);
      };
      Vec even = Vec::all(0.0f), odd = even;  // Two chains hide the latency of the sum.
      int64_t p = 0;
      for (; p + 2 <= row.count; p += 2) even = add(even, p), odd = add(odd, p + 1);
      if (p < row.count) even = add(even, p);
      add_to(sum_row, even + odd);
      sum_row += kLanes;
    }
  }
}

// sums_j += sum over i of weights(i, j) a_i.
inline void sum_over_queries(const PairList& pairs, const float* weights, HeadPlanes a, HeadPlanes sums) {
  for (int64_t plane = 0; plane < a.count; ++plane) {
    const float* a_row = a.plane(plane);
    float* sum_rows = sums.plane(plane);
    for (const PairRow row : pairs.rows()) {
      const Vec value = Vec::load(a_row);
      for (int64_t p = 0; p < row.count; ++p) {
        float* target = row_of(sum_rows, row.key[p]);
        fma(Vec::all(weights[row.at + p]), value, Vec::load(target)).store(target);
      }
      a_row += kLanes;
    }
  }
}

// The logits of one head, -inf in unused lanes. The forward and backward pass share this, so they agree to the bit.
inline void compute_logits(const sf_attention& problem, const PairList& pairs, int64_t head, Planes& scaled_q, Planes& k,
                           Tables& tables, float* logits) {
  const auto dot = problem.num_bins ? dot_pairs<Dot::kLogits> : dot_pairs<Dot::kPlain>;
  dot(pairs, scaled_q.head(head), k.head(head), tables.head(head), -kInfinity, logits);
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
