// Sampling, neighbours and windows. Callers have checked that coordinates are finite and that offsets are valid.
//
// `xyz` is [N, 3], `offsets` is [scenes + 1], and `order` is the result of sf_tree_order. Ties go to the lowest row.
#pragma once

#include "common/api.h"

// order [N]: the rows, scene by scene, in the order of the leaves of a k-d tree.
SF_API int sf_tree_order(const double* xyz, const int64_t* offsets, int64_t scenes, int64_t* order, int64_t threads);

// Scene b's picks fill picks[pick_offsets[b]] up to picks[pick_offsets[b + 1]].
SF_API int sf_farthest_point_sample(const double* xyz, const int64_t* offsets, int64_t scenes,
                                    const int64_t* order, const int64_t* pick_offsets, int64_t* picks, int64_t threads);

// rows and distances [queries, k]: the nearest points at a squared distance of at most `limit`, then -1 and infinity.
// `visit` orders the queries within their scenes and `labels` renames the rows; they and `distances` may be null.
SF_API int sf_nearest(const double* xyz, const int64_t* offsets, int64_t scenes, const int64_t* order,
                      const double* queries, const int64_t* query_offsets, const int64_t* visit, int64_t k,
                      double limit, const int64_t* labels, int32_t* rows, double* distances, int64_t threads);

// planes [count, 6]: the normal, offset, thickness and spread of the plane through each point's neighbours [count, k].
SF_API int sf_fit_planes(const float* xyz, const int32_t* neighbours, int64_t count, int64_t k, float* planes,
                         int64_t threads);

// patches [count]: the lowest row that links between neighbours [count, k] of one label join to each row.
SF_API int sf_patches(const int32_t* neighbours, const int64_t* labels, int64_t count, int64_t k, int64_t* patches);

// Numbers the distinct rows of cells [N, 3] in order of appearance, apart for each scene.
SF_API int sf_label_cells(const int64_t* cells, const int64_t* offsets, int64_t scenes, int64_t* labels,
                          int64_t* first_rows, int64_t* label_count);

// A counting sort: the rows of label l, ascending, fill rows[offsets[l]] up to rows[offsets[l + 1]].
SF_API int sf_rows_by_label(const int64_t* labels, int64_t count, const int64_t* offsets, int64_t label_count,
                            int64_t* rows);

// Each group's keys: the rows of its small cell, then the sparse rows of its large cell from other small cells.
SF_API int sf_stratified_keys(const int64_t* small_of_row, const int64_t* small_of_group, const int64_t* dense_offsets,
                              const int64_t* dense_rows, const int64_t* large_of_group, const int64_t* sparse_offsets,
                              const int64_t* sparse_rows, int64_t groups, int64_t* key_offsets, int64_t* key_rows);

// codes [N] of cells [N, 3] below 2^depth <= 2^21, on a Z or Hilbert curve; `transposed` swaps x and y first.
SF_API int sf_curve_codes(const int64_t* cells, int64_t count, int64_t hilbert, int64_t transposed, int64_t depth,
                          int64_t* codes);

// Fills the lines `rows` [count] of table [N, size^3]. `keys` [count] rise strictly and hold 21 bits of each of x, y
// and z, highest first, with a margin of size / 2 at both ends.
SF_API int sf_voxel_neighbours(const int64_t* keys, const int64_t* rows, int64_t count, int64_t size, int32_t* table,
                               int64_t threads);
