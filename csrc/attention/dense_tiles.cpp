#include "attention/dense_tiles.h"

namespace sf {
namespace {

constexpr int64_t kLeastKeys = 12;
constexpr int64_t kStepKeys = 48;  // Their logits stay in the first-level cache.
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

template <class Body>
void for_steps(Span heads, int64_t keys, Body&& body) {
  const int64_t steps = (keys + kStepKeys - 1) / kStepKeys;
  for (int64_t head = heads.begin; head < heads.end; ++head) {
    for (int64_t step = 0; step < steps; ++step) body(head, Span{keys * step / steps, keys * (step + 1) / steps});
  }
}

Target from_row(Target matrix, int64_t row) { return {matrix.row(row), matrix.stride, matrix.columns}; }

// out [keys, channels] = weights [keys, queries] x rows [queries, channels], of which `columns` is the transpose.
// Here channels do lie in the lanes. A few beyond the last whole Vec are cheaper as sums across the queries' lanes.
void sum_over_queries(Target out, Target weights, Target rows, Target columns, int64_t keys) {
  const int64_t odd = out.columns % kLanes, whole = odd > kMostOddChannels ? out.columns : out.columns - odd;
  multiply({out.data, out.stride, whole}, {}, weights.left(), rows.right(), keys, weights.columns);
  for (int64_t c = whole; c < out.columns; c += 2) {
    const float *first = columns.row(c), *second = columns.row(std::min(c + 1, out.columns - 1));
    for (int64_t j = 0; j < keys; ++j) {
      Vec first_sum = Vec::all(0.0f), second_sum = first_sum;
      for (int64_t i = 0; i < weights.columns; i += kLanes) {
        first_sum = fma(Vec::load(weights.row(j) + i), Vec::load(first + i), first_sum);
        second_sum = fma(Vec::load(weights.row(j) + i), Vec::load(second + i), second_sum);
      }
      out.row(j)[c] = sum(first_sum), out.row(j)[c + 1] = sum(second_sum);
    }
  }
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

void Columns::resize(int64_t queries) {
  queries_ = queries;
  stride_ = (vecs_for(queries) | 1) * kLanes;
  data_.resize(static_cast<size_t>(heads_.size() * width_ * stride_));
}

void Columns::reset_to_zeros(int64_t queries) {
  resize(queries);
  std::fill(data_.begin(), data_.end(), 0.0f);
}

void Columns::transpose_from(Planes& rows, int64_t queries) {
  reset_to_zeros(queries);
  for (int64_t h = heads_.begin; h < heads_.end; ++h) {
    transpose(rows.rows(h).data, rows.rows(h).stride, queries, width_, head(h).data, stride_);
  }
}

DenseLogits::DenseLogits(const sf_attention& problem, Span heads)
    : problem_(problem),
      heads_(heads),
      q_(heads, problem.q.width, Layout::kRows),
      k_(q_),
      v_(heads, problem.v.width, Layout::kRows),
      q_columns_(heads, problem.q.width),
      hidden_({0, 1}, kBlockKeys),
      logits_({0, 1}, kStepKeys) {}

void DenseLogits::load_queries(const Tile& tile) {
  q_.gather(problem_.q, problem_.pattern.queries, tile.queries, static_cast<float>(problem_.scale));
  q_columns_.transpose_from(q_, tile.queries.size());
  logits_.resize(tile.queries.size());
  if (problem_.mask) hidden_.resize(tile.queries.size());
}

void DenseLogits::load_keys(const Tile& tile, Span keys) {
  k_.gather(problem_.k, problem_.pattern.keys, keys);
  v_.gather(problem_.v, problem_.pattern.keys, keys);
  if (!problem_.mask) return;
  const Target hidden = hidden_.head(0);
  for (int64_t first = 0; first < hidden.columns; first += kLanes) {
    float rows[kLanes][kBlockKeys];
    for (int64_t i = 0; i < kLanes; ++i) {
      const int64_t slot = std::min(tile.queries.begin + first + i, tile.queries.end - 1);
      const uint8_t* mask = problem_.mask + tile.pair(slot, keys.begin);
      for (int64_t j = 0; j < keys.size(); ++j) rows[i][j] = mask[j] ? 0.0f : -kInfinity;
    }
    transpose(rows[0], kBlockKeys, kLanes, keys.size(), hidden.data + first, hidden.stride);
  }
}

Target DenseLogits::logits(int64_t head, Span step) {
  const Start start = problem_.mask ? from_row(hidden_.head(0), step.begin).start() : Start{};
  const Left keys = from_row(k_.rows(head), step.begin).left();
  multiply(logits_.head(0), start, keys, q_columns_.head(head).right(), step.size(), problem_.q.width);
  return logits_.head(0);
}

DenseForward::DenseForward(const sf_attention& problem)
    : DenseLogits(problem, {0, problem.pattern.num_heads}), sums_(heads_, problem.v.width), state_(heads_, 2) {}

void DenseForward::run(const Tile& tile, RunningSoftmax& softmax) {
  const int64_t queries = tile.queries.size(), width = problem_.v.width;
  load_queries(tile);
  sums_.reset_to_zeros(queries);
  state_.reset_to_zeros(queries);
  for (int64_t head = 0; head < heads_.end; ++head) std::fill_n(state_.head(head).row(0), queries, -kInfinity);
  for_key_blocks(tile, heads_.size() * (problem_.k.width + width), [&](Span keys) {
    load_keys(tile, keys);
    for_steps(heads_, keys.size(), [&](int64_t head, Span step) { attend(head, step); });
  });
  for (int64_t head = 0; head < heads_.end; ++head) {
    std::copy_n(state_.head(head).row(0), queries, softmax.largest(head));
    std::copy_n(state_.head(head).row(1), queries, softmax.total(head));
    const Target sums = sums_.head(head);
    for_vectors(width, [&](int64_t c, int64_t lanes) {
      transpose(sums.row(c), sums.stride, lanes, queries, softmax.values.head(head).plane(c / kLanes), kLanes);
    });
  }
}

void DenseForward::attend(int64_t head, Span step) {
  const Target weights = logits(head, step), sums = sums_.head(head), state = state_.head(head);
  const int64_t keys = step.size(), width = problem_.v.width;
  for (int64_t i = 0; i < weights.columns; i += kLanes) {
    const Vec before = Vec::load(state.row(0) + i);
    Vec largest = before, other = before;
    for (int64_t j = 0; j < keys; j += 2) {
      largest = max(Vec::load(weights.row(j) + i), largest);
      other = max(Vec::load(weights.row(std::min(j + 1, keys - 1)) + i), other);
    }
    largest = max(other, largest);
    const Vec shift = max(largest, Vec::all(std::numeric_limits<float>::lowest()));  // -inf - -inf is NaN
    Vec total = Vec::all(0.0f);
    for (int64_t j = 0; j < keys; ++j) {
      const Vec weight = exp(Vec::load(weights.row(j) + i) - shift);
      weight.store(weights.row(j) + i);
      total += weight;
    }
    const Vec decay = exp(before - shift);
    largest.store(state.row(0) + i);
    fma(Vec::load(state.row(1) + i), decay, total).store(state.row(1) + i);
    for (int64_t c = 0; c < width; ++c) (Vec::load(sums.row(c) + i) * decay).store(sums.row(c) + i);
  }
  multiply(sums, sums.start(), from_row(v_.rows(head), step.begin).left().transposed(), weights.right(), width, keys);
}

DenseBackward::DenseBackward(const sf_attention& problem, const Upstream& upstream, SharedSums& sums, int64_t worker,
                             Span heads)
    : DenseLogits(problem, heads),
      upstream_(upstream),
      sums_(sums),
      worker_(worker),
      grad_out_(v_),
      grad_k_(k_),
      grad_v_(v_),
      grad_out_columns_(heads, problem.v.width),
      grad_q_columns_(q_columns_),
      grad_logits_(logits_),
      terms_(heads) {}

void DenseBackward::run(const Tile& tile) {
  const int64_t queries = tile.queries.size();
  load_queries(tile);
  grad_out_.gather(upstream_.grad_out, problem_.pattern.queries, tile.queries);
  grad_out_columns_.transpose_from(grad_out_, queries);
  terms_.load(problem_.pattern, upstream_, tile.queries, grad_out_);
  grad_q_columns_.reset_to_zeros(queries);
  grad_logits_.resize(queries);
  for_key_blocks(tile, 2 * heads_.size() * (problem_.k.width + problem_.v.width), [&](Span keys) {
    load_keys(tile, keys);
    grad_k_.resize(keys.size());
    grad_v_.resize(keys.size());
    for_steps(heads_, keys.size(), [&](int64_t head, Span step) { differentiate(head, step); });
    sums_.k.add(worker_, grad_k_, keys);
    sums_.v.add(worker_, grad_v_, keys);
  });
  Planes& grad_q = q_;  // The queries themselves are no longer needed.
  for (int64_t head = heads_.begin; head < heads_.end; ++head) {
    const Target columns = grad_q_columns_.head(head), rows = grad_q.rows(head);
    transpose(columns.data, columns.stride, rows.columns, queries, rows.data, rows.stride);
  }
  sums_.q.add(worker_, grad_q, tile.queries, static_cast<float>(problem_.scale));
}

void DenseBackward::differentiate(int64_t head, Span step) {
  const auto of_step = [&](Planes& planes) { return from_row(planes.rows(head), step.begin); };
  const Target weights = logits(head, step), gradients = grad_logits_.head(0), grad_q = grad_q_columns_.head(head);
  const int64_t keys = step.size();
  multiply(gradients, {}, of_step(v_).left(), grad_out_columns_.head(head).right(), keys, problem_.v.width);
  for (int64_t i = 0; i < weights.columns; i += kLanes) {
    const Vec shift = Vec::load(terms_.shift(head) + i), delta = Vec::load(terms_.delta(head) + i);
    for (int64_t j = 0; j < keys; ++j) {
      const Vec weight = exp(Vec::load(weights.row(j) + i) - shift);
      weight.store(weights.row(j) + i);
      (weight * (Vec::load(gradients.row(j) + i) - delta)).store(gradients.row(j) + i);
    }
  }
  sum_over_queries(of_step(grad_v_), weights, grad_out_.rows(head), grad_out_columns_.head(head), keys);
  sum_over_queries(of_step(grad_k_), gradients, q_.rows(head), q_columns_.head(head), keys);
  multiply(grad_q, grad_q.start(), of_step(k_).left().transposed(), gradients.right(), problem_.k.width, keys);
}

}  // namespace sf
