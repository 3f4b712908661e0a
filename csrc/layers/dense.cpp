// LayerNorm, one or two linear layers and a residual, a tile of rows at a time: nothing between x and y leaves the
// cache, and the backward pass recomputes it.
#include <memory>

#include "common/errors.h"
#include "common/parallel.h"
#include "layers/api.h"
#include "layers/rowwise.h"

namespace sf {
namespace {

constexpr int64_t kTileRows = 96;

// A vector of parameters, padded. Absent ones are zeros.
Matrix padded(const float* values, int64_t columns) {
  Matrix tile(1, columns);
  if (values) tile.load(values, 1);
  return tile;
}

// The parameters in the form that products read, shared by the workers.
struct Layers {
  const sf_dense_problem& problem;
  const bool normed, two;
  const int64_t in, first, out;
  const Matrix norm_weight, norm_bias, first_bias, second_bias;
  Packed first_forward, second_forward, first_backward, second_backward;

  explicit Layers(const sf_dense_problem& p)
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
    const float *weight = layers.norm_weight.row(0), *bias = layers.norm_bias.row(0);
    for (int64_t i = 0; i < rows; ++i) {
      const float* from = standard.row(i);
      float* to = values.row(i);
      for (int64_t c = 0; c < layers.in; c += kLanes) {
        fma(Vec::load(from + c), Vec::load(weight + c), Vec::load(bias + c)).store(to + c);
      }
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
void activate(Matrix& hidden, int64_t rows, Matrix& slopes) {
  for (int64_t i = 0; i < rows; ++i) {
    float *values = hidden.row(i), *kept = slopes.row(i);
    for (int64_t c = 0, columns = hidden.columns; c < columns; c += kLanes) {
      const Gelu gelu(Vec::load(values + c));
      gelu.value.store(values + c);
      if constexpr (KeepSlopes) gelu.slope.store(kept + c);
    }
  }
}

void forward(const Layers& layers, int64_t begin, int64_t end, const float* residual, float* y) {
  Inputs inputs(layers);
  Matrix first(kTileRows, layers.first), second(kTileRows, layers.two ? layers.out : 0);
  const Start first_bias{layers.first_bias.row(0), 0}, second_bias{layers.second_bias.row(0), 0};
  for (; begin < end; begin += kTileRows) {
    const int64_t rows = std::min(kTileRows, end - begin), offset = begin * layers.out;
    inputs.load(layers, begin, rows);
    multiply(first, first_bias, inputs.values.left(), layers.first_forward.right(), rows, layers.in);
    if (layers.two) {
      activate<false>(first, rows, first);
      multiply(second, second_bias, first.left(), layers.second_forward.right(), rows, layers.first);
    }
    const float* added = shifted(layers.two ? layers.problem.x : residual, offset);
    store_rows(layers.two ? second : first, rows, shifted(layers.problem.row_scale, begin), added, y + offset);
  }
}

// One worker's share of the gradients of a linear layer.
struct LinearSums {
  Matrix weight, bias;

  LinearSums(int64_t outputs, int64_t inputs) : weight(outputs, inputs), bias(1, outputs) {}

  void add(const Matrix& grad_outputs, const Matrix& inputs, int64_t rows) {
    multiply(weight, weight.start(), grad_outputs.left().transposed(), inputs.right(), grad_outputs.columns, rows);
    add_rows(bias.row(0), grad_outputs, rows);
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
        hidden_(kTileRows, layers.two ? layers.first : 0),
        slopes_(kTileRows, hidden_.columns) {}

  void run(int64_t begin, int64_t rows, const float* grad_y, float* grad_x) {
    grad_y += begin * layers_.out;
    inputs_.load(layers_, begin, rows);
    grad_out_.load(grad_y, rows, shifted(layers_.problem.row_scale, begin));
    const Matrix& grad_first = layers_.two ? through_second(rows) : grad_out_;
    first.add(grad_first, inputs_.values, rows);
    if (!grad_x && !layers_.normed) return;
    multiply(grad_in_, {}, grad_first.left(), layers_.first_backward.right(), rows, layers_.first);
    if (layers_.normed) through_norm(rows);
    if (grad_x) store_rows(grad_in_, rows, nullptr, layers_.two ? grad_y : nullptr, grad_x + begin * layers_.in);
  }

  LinearSums first, second;
  Matrix norm_weight, norm_bias;

 private:
  const Matrix& through_second(int64_t rows) {
    const Start bias{layers_.first_bias.row(0), 0};
    multiply(hidden_, bias, inputs_.values.left(), layers_.first_forward.right(), rows, layers_.in);
    activate<true>(hidden_, rows, slopes_);
    second.add(grad_out_, hidden_, rows);
    multiply(hidden_, {}, grad_out_.left(), layers_.second_backward.right(), rows, layers_.out);
    for (int64_t i = 0; i < rows; ++i) scale_row(hidden_.row(i), slopes_.row(i), layers_.first);
    return hidden_;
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

int sf_dense(const sf_dense_problem* problem, const float* residual, float* y, int64_t threads) {
  return sf::guarded([&] {
    sf::Layers layers(*problem);
    layers.pack(false, threads);
    const int64_t rows = problem->rows, workers = layers.workers(threads);
    sf::parallel_workers(workers, [&](int64_t worker) {
      sf::forward(layers, rows * worker / workers, rows * (worker + 1) / workers, residual, y);
    });
  });
}

int sf_dense_backward(const sf_dense_problem* problem, const float* grad_y, float* grad_x,
                      const sf_dense_parameters* gradients, int64_t threads) {
  return sf::guarded([&] {
    using sf::Backward, sf::Matrix;
    sf::Layers layers(*problem);
    layers.pack(true, threads);
    const int64_t rows = problem->rows, workers = layers.workers(threads);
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
