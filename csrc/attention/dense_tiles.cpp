#include "attention/dense_tiles.h"

#include "common/blocks.h"

namespace sf {
namespace {

constexpr int64_t kLeastKeys = 12;
constexpr int64_t kStepKeys = 72;  // Their rows and a strip of their logits stay in the first-level cache.
constexpr int64_t kMostHeldFloats = 1 << 21;
// Of [keys, queries] matrices. An odd number of Vecs spreads a strip over the cache's sets.
constexpr int64_t kKeyStride = (vecs_for(kTileQueries) | 1) * kLanes;
constexpr int64_t kMostOddChannels = 4;

// Products multiply hidden pairs by zero, which cancels neither a NaN nor an overflow.
bool is_tame(const sf_rows& rows, const sf_lists& lists, Span slots, int64_t heads) {
  Vec squares = Vec::all(0.0f);
  for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
    Vec of_row = Vec::all(0.0f);
    for (int64_t head = 0; head < heads; ++head) {
      const float* row = head_of(rows, row_at(lists, slot), head);
      for_vectors(rows.width, [&](int64_t c, int64_t lanes) {
        of_row = fma(Vec::load(row + c, lanes), Vec::load(row + c, lanes), of_row);
      });
    }
    squares += of_row;
  }
  return sum(squares) < 1e30f;
}

// Keys that the group's next tiles need too are one block, so that they are loaded, and their gradients added, once.
template <class Body>
void for_blocks(const sf_attention& problem, const Tile& tile, int64_t floats_per_key, Body&& body) {
  const bool shared = tile.queries.size() < tile.group_queries.size() && !problem.mask;
  if (shared && tile.keys.size() * floats_per_key <= kMostHeldFloats) return body(tile.keys);
  for_key_blocks(tile, floats_per_key, body);
}

template <class Body>
void for_steps(Span heads, int64_t keys, Body&& body) {
  for (int64_t head = heads.begin; head < heads.end; ++head) {
    for (int64_t key = 0; key < keys; key += kStepKeys) body(head, Span{key, std::min(key + kStepKeys, keys)});
  }
}

Left rows_of(Planes& planes, int64_t head, Span step) {
  const Target rows = planes.rows(head);
  return {rows.row(step.begin), rows.stride, 1};
}

}  // namespace

bool is_dense(const sf_attention& problem, const Tile& tile) {
  const int64_t queries = tile.queries.size(), keys = tile.keys.size(), heads = problem.pattern.num_heads;
  if (problem.num_bins || problem.bias || problem.causal || problem.mask_heads > 1 || problem.keep_scale != 1.0) {
    return false;
  }
  if (keys < kLeastKeys || problem.q.width == 0 || problem.v.width == 0) return false;
  // Measured: a listed pair costs twice its padded channels, and a lane of a product its channels and three more.
  const int64_t width = std::max(problem.q.width, problem.v.width);
  const int64_t least_pairs = round_to_lanes(queries) * keys * (width + 3) / (2 * round_to_lanes(width));
  if (queries * keys < least_pairs || !problem.mask) return queries * keys >= least_pairs;
  int64_t visible = 0;
  for (int64_t slot = tile.queries.begin; slot < tile.queries.end; ++slot) {
    const uint8_t* mask = problem.mask + tile.pair(slot, tile.keys.begin);
    uint32_t in_row = 0;
    for (int64_t j = 0; j < keys; ++j) in_row += mask[j] != 0;
    visible += in_row;
  }
  return visible >= least_pairs && is_tame(problem.q, problem.pattern.queries, tile.queries, heads) &&
         is_tame(problem.k, problem.pattern.keys, tile.keys, heads) &&
         is_tame(problem.v, problem.pattern.keys, tile.keys, heads);
}

void Columns::reset_to_zeros(int64_t queries) {
  queries_ = queries;
  data_.assign(static_cast<size_t>(heads_.size() * width_ * round_to_lanes(queries)), 0.0f);
}

void Columns::transpose_from(Planes& planes, int64_t queries) {
  reset_to_zeros(queries);
  for (int64_t head = heads_.begin; head < heads_.end; ++head) {
    for_vectors(queries, [&](int64_t i, int64_t rows) {
      for_vectors(width_, [&](int64_t c, int64_t lanes) {
        const float* source = planes.head(head).plane(c / kLanes) + i * kLanes;
        transpose(source, kLanes, rows, lanes, strip(head, i / kLanes) + c * kLanes, kLanes);
      });
    });
  }
}

void Columns::transpose_to(Planes& planes) {
  for (int64_t head = heads_.begin; head < heads_.end; ++head) {
    for_vectors(queries_, [&](int64_t i, int64_t rows) {
      for_vectors(width_, [&](int64_t c, int64_t lanes) {
        float* target = planes.head(head).plane(c / kLanes) + i * kLanes;
        transpose(strip(head, i / kLanes) + c * kLanes, kLanes, lanes, rows, target, kLanes);
      });
    });
  }
}

DenseLogits::DenseLogits(const sf_attention& problem, Span heads)
    : problem_(problem),
      heads_(heads),
      q_(heads, problem.q.width),
      k_(heads, problem.k.width, Layout::kRows),
      v_(heads, problem.v.width, Layout::kRows),
      q_columns_(heads, problem.q.width) {}

void DenseLogits::load_queries(const Tile& tile) {
  queries_ = tile.queries.size();
  q_.gather(problem_.q, problem_.pattern.queries, tile.queries, static_cast<float>(problem_.scale));
  q_columns_.transpose_from(q_, queries_);
}

void DenseLogits::load_keys(const Tile& tile, Span keys) {
  if (!holds(keys)) {
    k_.gather(problem_.k, problem_.pattern.keys, keys);
    v_.gather(problem_.v, problem_.pattern.keys, keys);
    keys_ = keys;
  }
  if (!problem_.mask) return;
  hidden_.resize(kBlockKeys * kKeyStride);
  for (int64_t first = 0; first < queries_; first += kLanes) {
    float rows[kLanes][kBlockKeys];
    for (int64_t i = 0; i < kLanes; ++i) {
      const int64_t slot = std::min(tile.queries.begin + first + i, tile.queries.end - 1);
      const uint8_t* mask = problem_.mask + tile.pair(slot, keys.begin);
      for (int64_t j = 0; j < keys.size(); ++j) rows[i][j] = mask[j] ? 0.0f : -kInfinity;
    }
    transpose(rows[0], kBlockKeys, kLanes, keys.size(), hidden_.data() + first, kKeyStride);
  }
}

template <int Vectors, class Finish>
SF_INLINE void DenseLogits::for_logits(int64_t head, Span step, int64_t first, Finish&& finish) {
  const float* hidden = problem_.mask ? hidden_.data() + step.begin * kKeyStride + first * kLanes : nullptr;
  multiply_strip<Vectors>(rows_of(k_, head, step), q_columns_.right(head, first), step.size(), problem_.q.width,
                          [&](int64_t j, int v, Vec logits) SF_INLINE_LAMBDA {
                            if (hidden) logits += Vec::load(hidden + j * kKeyStride + v * kLanes);
                            finish(j, v, logits);
                          });
}

DenseForward::DenseForward(const sf_attention& problem)
    : DenseLogits(problem, {0, problem.pattern.num_heads}), sums_(heads_, problem.v.width) {}

template <int Vectors>
SF_NOINLINE void DenseForward::attend(int64_t head, Span step, int64_t first, RunningSoftmax& softmax) {
  const int64_t keys = step.size(), width = problem_.v.width;
  alignas(64) float weights[kStepKeys][Vectors][kLanes];
  for_logits<Vectors>(head, step, first, [&](int64_t j, int v, Vec logits) SF_INLINE_LAMBDA {
    logits.store(weights[j][v]);
  });
  Vec decay[Vectors];
  for (int v = 0; v < Vectors; ++v) {
    const int64_t at = (first + v) * kLanes, lanes = queries_ - at;
    const Vec before = Vec::load(softmax.largest(head) + at, lanes);
    Vec largest = before, other = before;
    for (int64_t j = 0; j < keys; j += 2) {
      largest = max(Vec::load(weights[j][v]), largest);
      other = max(Vec::load(weights[std::min(j + 1, keys - 1)][v]), other);
    }
    largest = max(other, largest);
    const Vec shift = max(largest, Vec::all(std::numeric_limits<float>::lowest()));  // -inf - -inf is NaN
    Vec total = Vec::all(0.0f);
    for (int64_t j = 0; j < keys; ++j) {
      const Vec weight = exp(Vec::load(weights[j][v]) - shift);
      weight.store(weights[j][v]);
      total += weight;
    }
    decay[v] = exp(before - shift);
    largest.store(softmax.largest(head) + at, lanes);
    fma(Vec::load(softmax.total(head) + at, lanes), decay[v], total).store(softmax.total(head) + at, lanes);
  }
  float* sums = sums_.strip(head, first);
  multiply_strip<Vectors>(rows_of(v_, head, step).transposed(), {weights[0][0], Vectors * kLanes, kLanes}, width, keys,
                          [&](int64_t c, int v, Vec sum) SF_INLINE_LAMBDA {
                            float* target = sums + (v * width + c) * kLanes;
                            fma(Vec::load(target), decay[v], sum).store(target);
                          });
}

void DenseForward::run(const Tile& tile, RunningSoftmax& softmax) {
  load_queries(tile);
  sums_.reset_to_zeros(queries_);
  for_blocks(problem_, tile, heads_.size() * (problem_.k.width + problem_.v.width), [&](Span keys) {
    load_keys(tile, keys);
    for_steps(heads_, keys.size(), [&](int64_t head, Span step) {
      for_strips(queries_, [&](auto size, int64_t at) { attend<decltype(size)::value>(head, step, at, softmax); });
    });
  });
  sums_.transpose_to(softmax.values);
}

DenseBackward::DenseBackward(const sf_attention& problem, const Upstream& upstream, SharedSums& sums, int64_t worker,
                             Span heads)
    : DenseLogits(problem, heads),
      upstream_(upstream),
      sums_(sums),
      worker_(worker),
      grad_out_(heads, problem.v.width),
      grad_k_(q_),
      grad_v_(grad_out_),
      grad_out_columns_(heads, problem.v.width),
      grad_q_columns_(q_columns_),
      weights_(kStepKeys * kKeyStride),
      grad_logits_(weights_),
      terms_(heads) {}

// A strip of the weights and of the gradients of the logits and the queries.
template <int Vectors>
SF_NOINLINE void DenseBackward::differentiate(int64_t head, Span step, int64_t first) {
  const int64_t keys = step.size(), width = problem_.k.width;
  float *weights = weights_.data() + first * kLanes, *gradients = grad_logits_.data() + first * kLanes;
  const auto into = [](float* strip) {
    return [strip](int64_t j, int v, Vec sum) SF_INLINE_LAMBDA { sum.store(strip + j * kKeyStride + v * kLanes); };
  };
  for_logits<Vectors>(head, step, first, into(weights));
  const Right grad_out = grad_out_columns_.right(head, first);
  multiply_strip<Vectors>(rows_of(v_, head, step), grad_out, keys, problem_.v.width, into(gradients));
  for (int v = 0; v < Vectors; ++v) {
    const int64_t i = (first + v) * kLanes;
    const Vec shift = Vec::load(terms_.shift(head) + i), delta = Vec::load(terms_.delta(head) + i);
    for (int64_t at = v * kLanes; at < keys * kKeyStride; at += kKeyStride) {
      const Vec weight = exp(Vec::load(weights + at) - shift);
      weight.store(weights + at);
      (weight * (Vec::load(gradients + at) - delta)).store(gradients + at);
    }
  }
  float* grad_q = grad_q_columns_.strip(head, first);
  multiply_strip<Vectors>(rows_of(k_, head, step).transposed(), {gradients, kKeyStride, kLanes}, width, keys,
                          [&](int64_t c, int v, Vec sum) SF_INLINE_LAMBDA {
                            add_to(grad_q + (v * width + c) * kLanes, sum);
                          });
}

// sums [keys, channels] += weights [keys, queries] x rows [queries, channels], of which `columns` is the transpose.
// Here channels do lie in the lanes. A few beyond the last whole Vec are cheaper as sums across the queries' lanes.
SF_NOINLINE void DenseBackward::sum_over_queries(int64_t head, Span step, const float* weights, Planes& rows,
                                                 Columns& columns, int64_t width, Planes& sums) {
  const int64_t odd = width % kLanes, whole = odd > kMostOddChannels ? width : width - odd, keys = step.size();
  const HeadPlanes from = rows.head(head), to = sums.head(head);
  for_strips(whole, [&](auto size, int64_t first) SF_INLINE_LAMBDA {
    float* strip = to.plane(first) + step.begin * kLanes;
    multiply_strip<decltype(size)::value>(
        {weights, kKeyStride, 1}, {from.plane(first), kLanes, from.stride}, keys, queries_,
        [&](int64_t j, int v, Vec sum) SF_INLINE_LAMBDA { add_to(strip + v * to.stride + j * kLanes, sum); });
  });
  for (int64_t c = whole; c < width; c += 2) {
    const float *first = columns.strip(head, 0) + c * kLanes, *second = c + 1 < width ? first + kLanes : first;
    float* out = to.plane(whole / kLanes) + step.begin * kLanes + c - whole;
    for (int64_t j = 0; j < keys; ++j, out += kLanes) {
      Vec first_sum = Vec::all(0.0f), second_sum = first_sum;
      for (int64_t i = 0; i < queries_; i += kLanes) {
        const Vec weight = Vec::load(weights + j * kKeyStride + i);
        first_sum = fma(weight, Vec::load(first + i * width), first_sum);
        second_sum = fma(weight, Vec::load(second + i * width), second_sum);
      }
      out[0] += sum(first_sum), out[1] += sum(second_sum);
    }
  }
}

void DenseBackward::run(const Tile& tile) {
  load_queries(tile);
  grad_out_.gather(upstream_.grad_out, problem_.pattern.queries, tile.queries);
  grad_out_columns_.transpose_from(grad_out_, queries_);
  terms_.load(problem_.pattern, upstream_, tile.queries, grad_out_);
  grad_q_columns_.reset_to_zeros(queries_);
  for_blocks(problem_, tile, 2 * heads_.size() * (problem_.k.width + problem_.v.width), [&](Span keys) {
    if (!holds(keys)) {
      finish();
      grad_k_.reset_to_zeros(keys.size());
      grad_v_.reset_to_zeros(keys.size());
    }
    load_keys(tile, keys);
    for_steps(heads_, keys.size(), [&](int64_t head, Span step) {
      for_strips(queries_, [&](auto size, int64_t at) { differentiate<decltype(size)::value>(head, step, at); });
      sum_over_queries(head, step, grad_logits_.data(), q_, q_columns_, problem_.k.width, grad_k_);
      sum_over_queries(head, step, weights_.data(), grad_out_, grad_out_columns_, problem_.v.width, grad_v_);
    });
  });
  Planes& grad_q = q_;  // The queries themselves are no longer needed.
  grad_q_columns_.transpose_to(grad_q);
  sums_.q.add(worker_, grad_q, tile.queries, static_cast<float>(problem_.scale));
}

void DenseBackward::finish() {
  sums_.k.add(worker_, grad_k_, keys_);
  sums_.v.add(worker_, grad_v_, keys_);
  keys_ = {0, 0};
}

}  // namespace sf
