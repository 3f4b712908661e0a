// Sparse attention and its unfused steps. Tensors are float32 and indices int64. The structures are mirrored field by
// field in stratformer/ops/attention/backends/_cpu_structs.py.
#pragma once

#include "common/api.h"

// [rows, heads, width] with a contiguous last axis; strides count floats.
struct sf_rows {
  float* data;
  int64_t row_stride, head_stride, width;
};

// One side of a pattern. Group g lists the rows index[offsets[g]..offsets[g + 1]]; a null index is the rows in order.
struct sf_lists {
  const int64_t* offsets;
  const int64_t* index;
  int64_t index_length, num_rows;
};

// Pairs are numbered by group, query, key.
struct sf_pattern {
  sf_lists queries, keys;
  int64_t num_groups, num_heads;
  int64_t pair_capacity;  // Rows of the shortest per-pair tensor in the call, or -1 if there is none.
};

// Each is [num_bins, heads, width, 3] or null.
struct sf_tables {
  float *query, *key, *value;
};

struct sf_attention {
  sf_pattern pattern;
  sf_rows q, k, v;
  sf_tables tables;
  const float *query_xyz, *key_xyz;
  const float* bias;    // [pairs, bias_heads] or null
  const uint8_t* mask;  // [pairs, mask_heads] or null
  const int64_t *query_rank, *key_rank;
  int64_t num_bins;  // 0 without tables
  int64_t bias_heads, mask_heads, causal, seed, drop_threshold;
  double scale, position_offset, inverse_step, keep_scale;
};

// q, k and v are overwritten. The tables and `bias`, each of which may be null, must come in as zeros.
struct sf_attention_gradients {
  sf_rows q, k, v;
  sf_tables tables;
  float* bias;
};

// lse and grad_lse are [queries, heads].
SF_API int sf_attention_forward(const sf_attention* problem, const sf_rows* out, float* lse, int64_t threads);
SF_API int sf_attention_backward(const sf_attention* problem, const sf_rows* out, const float* lse,
                                 const sf_rows* grad_out, const float* grad_lse,
                                 const sf_attention_gradients* gradients, int64_t threads);

// Per-pair tensors are [pairs, heads].
// scores(i, j) = q_i . k_j
SF_API int sf_pair_scores(const sf_pattern* pattern, const sf_rows* q, const sf_rows* k, float* scores,
                          int64_t threads);
// out_i = sum over j of weights(i, j) rows_j, or with `to_keys`, out_j = sum over i of weights(i, j) rows_i
SF_API int sf_pair_aggregate(const sf_pattern* pattern, const float* weights, const sf_rows* rows, const sf_rows* out,
                             int64_t to_keys, int64_t threads);
// The softmax over each query's pairs; zeros where all its scores are -inf.
SF_API int sf_pair_softmax(const sf_pattern* pattern, const float* scores, float* weights, int64_t threads);
