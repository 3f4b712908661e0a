// The backbone's layers apart from attention, in float. Arrays are contiguous and callers have checked their shapes.
// Results repeat bit for bit at a given thread count, and a row's output never depends on the rows around it.
#pragma once

#include "common/api.h"

// Weights are [outputs, inputs]. Each member but `first_weight` may be null.
struct sf_dense_parameters {
  float *norm_weight, *norm_bias, *first_weight, *first_bias, *second_weight, *second_bias;
};

// With one layer:  y = residual + row_scale * first(LayerNorm(x))
// With two:        y = x + row_scale * second(GELU(first(LayerNorm(x))))
SF_API int sf_dense(const float* x, int64_t rows, int64_t in_channels, int64_t first_channels, const float* row_scale,
                    const sf_dense_parameters* parameters, const float* residual, float* y, int64_t threads);

// Recomputes what it needs from x. grad_x may be null.
SF_API int sf_dense_backward(const float* x, int64_t rows, int64_t in_channels, int64_t first_channels,
                             const float* row_scale, const sf_dense_parameters* parameters, const float* grad_y,
                             float* grad_x, const sf_dense_parameters* gradients, int64_t threads);

// y = residual + GELU(weight * standardise(x) + bias), without a step whose flag is 0. `residual` may be null.
SF_API int sf_normalise(const float* x, int64_t rows, int64_t channels, const float* weight, const float* bias,
                        int64_t standardised, int64_t activated, const float* residual, float* y, int64_t threads);

// `rows` [targets, k] lists rows of `features` [sources, channels]. An entry outside 0..sources-1 stands for none.
struct sf_neighbourhoods {
  const int32_t* rows;
  int64_t targets, k, sources, channels;
};

// out [targets, channels] = the sum of the neighbours' features times weights [targets, k].
SF_API int sf_neighbour_sum(const sf_neighbourhoods* lists, const float* features, const float* weights, float* out,
                            int64_t threads);
SF_API int sf_neighbour_sum_backward(const sf_neighbourhoods* lists, const float* grad_out, const float* weights,
                                     float* grad_features, int64_t threads);

// out and winners [targets, channels]: each channel's maximum, and the first place in the list that has it. k <= 256.
SF_API int sf_neighbour_max(const sf_neighbourhoods* lists, const float* features, float* out, uint8_t* winners,
                            int64_t threads);
SF_API int sf_neighbour_max_backward(const sf_neighbourhoods* lists, const float* grad_out, const uint8_t* winners,
                                     float* grad_features, int64_t threads);

// out [targets, channels, points] = the sum over neighbours j of features[j] * max(0, 1 - |x_j - x_i - K_p| / reach),
// for at most 16 kernel points K. Targets and sources are the same points, xyz.
SF_API int sf_kernel_point_sums(const sf_neighbourhoods* lists, const float* features, const float* xyz,
                                const float* kernel_points, int64_t points, double reach, float* out, int64_t threads);
SF_API int sf_kernel_point_sums_backward(const sf_neighbourhoods* lists, const float* grad_out, const float* xyz,
                                         const float* kernel_points, int64_t points, double reach,
                                         float* grad_features, int64_t threads);

// Submanifold convolution. Targets and sources are the same voxels, a list holds the row at each tap, and `weight` is
// [outputs, k, channels]. With `transposed` it is [channels, k, outputs] with its taps reversed, which is the adjoint.
// `bias` may be null. Results do not depend on the threads.
SF_API int sf_sparse_conv(const sf_neighbourhoods* table, const float* x, const float* weight, const float* bias,
                          int64_t outputs, int64_t transposed, float* y, int64_t threads);
SF_API int sf_sparse_conv_weight_gradient(const sf_neighbourhoods* table, const float* x, const float* grad_y,
                                          int64_t outputs, float* grad_weight, int64_t threads);
