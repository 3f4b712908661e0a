// LayerNorm, one or two linear layers and a residual, a tile of rows at a time: nothing between x and y leaves the
// cache, and the backward pass recomputes it.
#include <memory>

#include "common/blocks.h"
#include "common/errors.h"
#include "common/parallel.h"
#include "layers/api.h"
#include "layers/rowwise.h"

namespace sf {
namespace {

constexpr int64_t kTileRows = 96;
constexpr int64_t kSliceChannels = 192;  // A hidden layer is computed in slices that stay in the second-level cache.

// A vector of parameters, padded. Absent ones are zeros.
Matrix padded(const float* values, int64_t columns) {
  Matrix tile(1, columns);
  if (values) tile.load(values, 1);
  return tile;
}

struct Problem {
  const float* x;
  int64_t rows, in_channels, first_channels;
  const float* row_scale;
  sf_dense_parameters parameters;
};

// The parameters in the form that products read, shared by the workers.
struct Layers {
  const Problem problem;
  const bool normed, two;
  const int64_t in, first, out;
  const Matrix norm_weight, norm_bias, first_bias, second_bias;
  Packed first_forward, second_forward, first_backward, second_backward;

  explicit Layers(const Problem& p)
      : problem(p),
        normed(p.parameters.norm_weight),
        two(p.parameters.second_weight),
        in(p.in_channels),
        first(p.first_channels),
        out(two ? in : first),
        norm_weight(padded(p.parameters.norm_weight, in)),
        norm_bias(padded(p.parameters.norm_bias, in)),
        first_bias(padded(p.parameters.first_bias, first)),
        second_bias(padded(p.parameters.second_bias, out)) {
    require(in > 0 && first > 0, "a linear layer needs at least one input and one output");
  }

  void pack(bool backward, int64_t threads) {
    const Left first_weight{problem.parameters.first_weight, in, 1};
    const Left second_weight{problem.parameters.second_weight, first, 1};
    parallel_for(two ? 2 : 1, 1, threads, [&](int64_t job, int64_t) {
      if (job == 0 && (two || !backward)) first_forward.load(first_weight.transposed(), in, first);
      if (job == 1 && !backward) second_forward.load(second_weight.transposed(), first, out);
      if (job == (two ? 1 : 0) && backward) first_backward.load(first_weight, first, in);
      if (job == 1 && backward) second_backward.load(second_weight, out, first);
    });
  }

  // The hidden layer's channels from `channel`, in `slice`.
  Target hidden(Matrix& slice, const Matrix& inputs, int64_t rows, int64_t channel) const {
    const Target target{slice.row(0), slice.stride, std::min(kSliceChannels, first - channel)};
    const Right weights = first_forward.right().from(0, channel / kLanes);
    multiply(target, {first_bias.row(0) + channel, 0}, inputs.left(), weights, rows, in);
    return target;
  }

  int64_t slice_channels() const { return two ? std::min(kSliceChannels, first) : 0; }
  int64_t workers(int64_t threads) const { return std::clamp<int64_t>(problem.rows / (kTileRows / 3), 1, threads); }
};

// The input of the first layer for some rows, and what LayerNorm's backward pass needs.
struct Inputs {
  Matrix values, standard;
  float inverse_deviation[kTileRows] = {};

  explicit Inputs(const Layers& layers)
      : values(kTileRows, layers.in), standard(kTileRows, layers.normed ? layers.in : 0) {}

  void load(const Layers& layers, int64_t begin, int64_t rows) {
    const float* x = layers.problem.x + begin * layers.in;
    if (!layers.normed) return values.load(x, rows);
    // Two loops, so that the square roots of many rows overlap.
    for (int64_t i = 0; i < rows; ++i) {
      inverse_deviation[i] = standardise(x + i * layers.in, layers.in, standard.row(i));
    }
    for (int64_t i = 0; i < rows; ++i) {
      apply_affine(standard.row(i), layers.norm_weight, layers.norm_bias, values.row(i));
    }
  }
};

// target = added + scale * tile, in contiguous rows; `added` and `scales` may be null.
void store_rows(const Matrix& tile, int64_t rows, const float* scales, const float* added, float* target) {
  const int64_t columns = tile.columns;
  for (int64_t i = 0; i < rows; ++i) {
    const Vec scale = Vec::all(scales ? scales[i] : 1.0f);
    const float* source = tile.row(i);
    for_vectors(columns, [&](int64_t c, int64_t lanes) {
      const Vec base = added ? Vec::load(added + i * columns + c, lanes) : Vec::all(0.0f);
      fma(Vec::load(source + c), scale, base).store(target + i * columns + c, lanes);
    });
  }
}

const float* shifted(const float* data, int64_t offset) { return data ? data + offset : nullptr; }

// Applies GELU in place, and keeps its slopes if asked.
template <bool KeepSlopes>
void activate(const Target& hidden, int64_t rows, Matrix& slopes) {
  for (int64_t i = 0; i < rows; ++i) {
    float *values = hidden.row(i), *kept = slopes.row(i);
    for (int64_t c = 0, columns = hidden.columns; c < columns; c += kLanes) {
      const Gelu gelu(Vec::load(values + c));
      gelu.value.store(values + c);
      if constexpr (KeepSlopes) gelu.slope.store(kept + c);
    }
  }
}

class Forward {
 public:
  Forward(const Layers& layers, const float* residual, float* y)
      : layers_(layers),
        residual_(residual),
        y_(y),
        inputs_(layers),
        hidden_(kTileRows, layers.slice_channels()),
        sums_(kTileRows, layers.two ? layers.out : 0) {}

  void run(int64_t begin, int64_t rows) {
    const Layers& layers = layers_;
    const float* x = layers.problem.x + begin * layers.in;
    if (layers.normed || layers.two) inputs_.load(layers, begin, rows);
    if (!layers.two) {
      const Left left = layers.normed ? inputs_.values.left() : Left{x, layers.in, 1};
      for_strips(layers.out, [&](auto size, int64_t at) { project<decltype(size)::value>(left, begin, rows, at); });
      return;
    }
    for (int64_t c = 0; c < layers.first; c += kSliceChannels) {
      const Target hidden = layers.hidden(hidden_, inputs_.values, rows, c);
      activate<false>(hidden, rows, hidden_);
      const Start start = c ? sums_.start() : Start{layers.second_bias.row(0), 0};
      multiply(sums_, start, hidden.left(), layers.second_forward.right().from(c, 0), rows, hidden.columns);
    }
    store_rows(sums_, rows, shifted(layers.problem.row_scale, begin), x, y_ + begin * layers.out);
  }

 private:
  // A strip of a lone layer goes straight to y, so that waiting for memory overlaps with the product.
  template <int Vectors>
  SF_NOINLINE void project(const Left& left, int64_t begin, int64_t rows, int64_t vector) const {
    const int64_t stride = layers_.out, column = vector * kLanes, offset = begin * stride + column;
    const float *bias = layers_.first_bias.row(0) + column, *added = shifted(residual_, offset);
    const float* scales = shifted(layers_.problem.row_scale, begin);
    float* target = y_ + offset;
    const auto finish = [&](int64_t i, int v, Vec sum) SF_INLINE_LAMBDA {
      const int64_t at = i * stride + v * kLanes, lanes = stride - column - v * kLanes;
      const Vec base = added ? Vec::load(added + at, lanes) : Vec::all(0.0f);
      fma(sum + Vec::load(bias + v * kLanes), Vec::all(scales ? scales[i] : 1.0f), base).store(target + at, lanes);
    };
    const Right weights = layers_.first_forward.right().from(0, vector);
    multiply_strip<Vectors>({left.data, left.row_stride, 1}, weights, rows, layers_.in, finish);
  }

  const Layers& layers_;
  const float* residual_;
  float* y_;
  Inputs inputs_;
  Matrix hidden_, sums_;
};

// One worker's share of the gradients of a linear layer.
struct LinearSums {
  Matrix weight, bias;

  LinearSums(int64_t outputs, int64_t inputs) : weight(outputs, inputs), bias(1, outputs) {}

  // The two matrices hold the channels from `output` and from `input`.
  void add(const Target& grad_outputs, int64_t output, const Target& inputs, int64_t input, int64_t rows) {
    const Target part{weight.row(output) + input, weight.stride, inputs.columns};
    multiply(part, part.start(), grad_outputs.left().transposed(), inputs.right(), grad_outputs.columns, rows);
    if (input == 0) add_rows(bias.row(0) + output, grad_outputs, rows);
  }
};

class Backward {
 public:
  explicit Backward(const Layers& layers)
      : first(layers.first, layers.in),
        second(layers.two ? layers.out : 0, layers.first),
        norm_weight(1, layers.in),
        norm_bias(1, layers.in),
        layers_(layers),
        inputs_(layers),
        grad_out_(kTileRows, layers.out),
        grad_in_(kTileRows, layers.in),
        hidden_(kTileRows, layers.slice_channels()),
        slopes_(kTileRows, hidden_.columns) {}

  void run(int64_t begin, int64_t rows, const float* grad_y, float* grad_x) {
    grad_y += begin * layers_.out;
    inputs_.load(layers_, begin, rows);
    grad_out_.load(grad_y, rows, shifted(layers_.problem.row_scale, begin));
    if (layers_.two) {
      for (int64_t c = 0; c < layers_.first; c += kSliceChannels) through_first(through_second(rows, c), rows, c, true);
    } else {
      through_first(grad_out_, rows, 0, grad_x || layers_.normed);
    }
    if (layers_.normed) through_norm(rows);
    if (grad_x) store_rows(grad_in_, rows, nullptr, layers_.two ? grad_y : nullptr, grad_x + begin * layers_.in);
  }

  LinearSums first, second;
  Matrix norm_weight, norm_bias;

 private:
  // The gradient of the hidden layer's slice from `channel`, before GELU.
  Target through_second(int64_t rows, int64_t channel) {
    const Target hidden = layers_.hidden(hidden_, inputs_.values, rows, channel);
    activate<true>(hidden, rows, slopes_);
    second.add(grad_out_, 0, hidden, channel, rows);
    const Right weights = layers_.second_backward.right().from(0, channel / kLanes);
    multiply(hidden, {}, grad_out_.left(), weights, rows, layers_.out);
    for (int64_t i = 0; i < rows; ++i) scale_row(hidden.row(i), slopes_.row(i), hidden.columns);
    return hidden;
  }

  void through_first(const Target& gradient, int64_t rows, int64_t channel, bool to_inputs) {
    first.add(gradient, channel, inputs_.values, 0, rows);
    if (!to_inputs) return;
    const Right weights = layers_.first_backward.right().from(channel, 0);
    multiply(grad_in_, channel ? grad_in_.start() : Start{}, gradient.left(), weights, rows, gradient.columns);
  }

  void through_norm(int64_t rows) {
    add_rows(norm_weight.row(0), grad_in_, rows, &inputs_.standard);
    add_rows(norm_bias.row(0), grad_in_, rows);
    for (int64_t i = 0; i < rows; ++i) {
      scale_row(grad_in_.row(i), layers_.norm_weight.row(0), layers_.in);
      standardise_backward(grad_in_.row(i), inputs_.standard.row(i), inputs_.inverse_deviation[i], layers_.in);
    }
  }

  static SF_INLINE void scale_row(float* row, const float* factors, int64_t columns) {
    for (int64_t c = 0; c < columns; c += kLanes) (Vec::load(row + c) * Vec::load(factors + c)).store(row + c);
  }

  const Layers& layers_;
  Inputs inputs_;
  Matrix grad_out_, grad_in_, hidden_, slopes_;
};

using Shares = std::vector<std::unique_ptr<Backward>>;

// Adds up one gradient's shares, always in the order of the workers.
template <class Pick>
void reduce(const Shares& shares, int64_t rows, float* target, Pick&& pick) {
  if (!target) return;
  const int64_t columns = pick(*shares[0]).columns;
  parallel_for(rows, 1 + 32768 / columns, static_cast<int64_t>(shares.size()), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      for_vectors(columns, [&](int64_t c, int64_t lanes) {
        Vec total = Vec::all(0.0f);
        for (const auto& share : shares) total += Vec::load(pick(*share).row(i) + c);
        total.store(target + i * columns + c, lanes);
      });
    }
  });
}

}  // namespace
}  // namespace sf

int sf_dense(const float* x, int64_t rows, int64_t in_channels, int64_t first_channels, const float* row_scale,
             const sf_dense_parameters* parameters, const float* residual, float* y, int64_t threads) {
  return sf::guarded([&] {
    sf::Layers layers({x, rows, in_channels, first_channels, row_scale, *parameters});
    layers.pack(false, threads);
    const int64_t workers = layers.workers(threads);
    const int64_t tiles = (rows + workers * sf::kTileRows - 1) / (workers * sf::kTileRows) * workers;
    std::atomic<int64_t> next{0};
    sf::parallel_workers(workers, [&](int64_t) {
      sf::Forward forward(layers, residual, y);
      for (int64_t t; (t = next++) < tiles;) forward.run(rows * t / tiles, rows * (t + 1) / tiles - rows * t / tiles);
    });
  });
}

int sf_dense_backward(const float* x, int64_t rows, int64_t in_channels, int64_t first_channels, const float* row_scale,
                      const sf_dense_parameters* parameters, const float* grad_y, float* grad_x,
                      const sf_dense_parameters* gradients, int64_t threads) {
  return sf::guarded([&] {
    using sf::Backward, sf::Matrix;
    sf::Layers layers({x, rows, in_channels, first_channels, row_scale, *parameters});
    layers.pack(true, threads);
    const int64_t workers = layers.workers(threads);
    sf::Shares shares(workers);
    sf::parallel_workers(workers, [&](int64_t worker) {
      shares[worker] = std::make_unique<Backward>(layers);
      const int64_t end = rows * (worker + 1) / workers;
      for (int64_t begin = rows * worker / workers; begin < end; begin += sf::kTileRows) {
        shares[worker]->run(begin, std::min(sf::kTileRows, end - begin), grad_y, grad_x);
      }
    });
    sf::reduce(shares, 1, gradients->norm_weight, [](Backward& s) -> Matrix& { return s.norm_weight; });
    sf::reduce(shares, 1, gradients->norm_bias, [](Backward& s) -> Matrix& { return s.norm_bias; });
    sf::reduce(shares, layers.first, gradients->first_weight, [](Backward& s) -> Matrix& { return s.first.weight; });
    sf::reduce(shares, 1, gradients->first_bias, [](Backward& s) -> Matrix& { return s.first.bias; });
    sf::reduce(shares, layers.out, gradients->second_weight, [](Backward& s) -> Matrix& { return s.second.weight; });
    sf::reduce(shares, 1, gradients->second_bias, [](Backward& s) -> Matrix& { return s.second.bias; });
  });
}

int sf_normalise(const float* x, int64_t rows, int64_t channels, const float* weight, const float* bias,
                 int64_t standardised, int64_t activated, const float* residual, float* y, int64_t threads) {
  return sf::guarded([&] {
    const sf::Matrix weights = sf::padded(weight, channels), biases = sf::padded(bias, channels);
    sf::parallel_for(rows, 16 * sf::kTileRows, threads, [&](int64_t begin, int64_t end) {
      sf::Matrix tile(sf::kTileRows, channels);
      for (; begin < end; begin += sf::kTileRows) {
        const int64_t count = std::min(sf::kTileRows, end - begin), offset = begin * channels;
        if (!standardised) tile.load(x + offset, count);
        for (int64_t i = 0; standardised && i < count; ++i) {
          sf::standardise(x + offset + i * channels, channels, tile.row(i));
        }
        for (int64_t i = 0; i < count; ++i) sf::apply_affine(tile.row(i), weights, biases, tile.row(i));
        if (activated) sf::activate<false>(tile, count, tile);
        sf::store_rows(tile, count, nullptr, sf::shifted(residual, offset), y + offset);
      }
    });
  });
}
