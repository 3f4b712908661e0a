// Submanifold sparse convolution. For a tile of rows and one tap at a time, the occupied pairs form a matrix product
// whose rows are read and added to where they lie, so nothing is gathered and empty taps cost nothing.
#include "common/blocks.h"
#include "common/errors.h"
#include "layers/neighbourhoods.h"

namespace sf {
namespace {

// Enough rows to pay for packing a tap's weights, and few enough for the second-level cache.
constexpr int64_t kTileRows = 512, kTileColumns = 128, kGatheredPairs = 96;
// The weight gradient is summed in parts of the rows, whose number depends on the shapes alone.
constexpr int64_t kPartRows = 2048, kPartFloats = 1 << 21;

int64_t pieces(int64_t count, int64_t most) { return (count + most - 1) / most; }

// The occupied pairs of one tap, for up to kTileRows rows from `begin`.
struct TapPairs {
  int32_t targets[kTileRows], sources[kTileRows];  // Targets count from `begin`.
  int64_t count = 0;

  TapPairs(const sf_neighbourhoods& table, int64_t tap, int64_t begin, int64_t rows) {
    const int32_t* entry = table.rows + begin * table.k + tap;
    int32_t highest = -1;
    int64_t found = 0;
    for (int32_t i = 0; i < rows; ++i, entry += table.k) {  // Without a branch, which occupancy would defeat.
      targets[found] = i;
      sources[found] = *entry;
      found += *entry >= 0;
      highest = std::max(highest, *entry);
    }
    require(highest < table.sources, "the table holds a row out of range");
    count = found;
  }
};

template <int Vectors>
void add_strip(const TapPairs& pairs, const float* x, int64_t channels, Right weights, float* sums, int64_t stride) {
  for_pieces<kBlockRows>(0, pairs.count, [&](auto size, int64_t first) SF_INLINE_LAMBDA {
    const auto left_row = [&](int i) SF_INLINE_LAMBDA { return x + pairs.sources[first + i] * channels; };
    const auto finish = [&](int i, int v, Vec sum) SF_INLINE_LAMBDA {
      add_to(sums + pairs.targets[first + i] * stride + v * kLanes, sum);
    };
    multiply_block<decltype(size)::value, Vectors>(left_row, 1, weights, channels, finish);
  });
}

void convolve(const sf_neighbourhoods& table, const float* x, const float* weight, const float* bias, int64_t outputs,
              bool transposed, float* y, int64_t threads) {
  const int64_t taps = table.k, inputs = table.channels;
  const int64_t row_tiles = pieces(table.targets, kTileRows), column_tiles = pieces(outputs, kTileColumns);
  const auto tap_weights = [&](int64_t tap, int64_t column) {
    if (transposed) return Left{weight + (taps - 1 - tap) * outputs + column, taps * outputs, 1};
    return Left{weight + (column * taps + tap) * inputs, 1, taps * inputs};
  };
  std::atomic<int64_t> next{0};
  parallel_workers(std::min(threads, row_tiles * column_tiles), [&](int64_t) {
    Matrix sums(kTileRows, std::min(outputs, kTileColumns));
    Packed weights;
    for (int64_t item; (item = next++) < row_tiles * column_tiles;) {
      const int64_t tile = item % row_tiles, begin = table.targets * tile / row_tiles;
      const int64_t rows = table.targets * (tile + 1) / row_tiles - begin;
      const int64_t column = item / row_tiles * kTileColumns, columns = std::min(kTileColumns, outputs - column);
      for_vectors(columns, [&](int64_t c, int64_t lanes) {
        const Vec start = bias ? Vec::load(bias + column + c, lanes) : Vec::all(0.0f);
        for (int64_t i = 0; i < rows; ++i) start.store(sums.row(i) + c);
      });
      for (int64_t tap = 0; tap < taps; ++tap) {
        const TapPairs pairs(table, tap, begin, rows);
        if (pairs.count == 0) continue;
        weights.load(tap_weights(tap, column), inputs, columns);
        for_strips(columns, [&](auto size, int64_t vector) {
          add_strip<decltype(size)::value>(pairs, x, inputs, weights.right().from(0, vector),
                                           sums.row(0) + vector * kLanes, sums.stride);
        });
      }
      for (int64_t i = 0; i < rows; ++i) copy_row(sums.row(i), columns, y + (begin + i) * outputs + column);
    }
  });
}

void weight_gradient(const sf_neighbourhoods& table, const float* x, const float* grad_y, int64_t outputs,
                     float* grad_weight, int64_t threads) {
  const int64_t taps = table.k, inputs = table.channels, size = outputs * taps * inputs;
  if (size == 0) return;
  const int64_t parts = std::max<int64_t>(1, std::min(table.targets / kPartRows, kPartFloats / size));
  std::vector<float> later_parts(static_cast<size_t>((parts - 1) * size));
  std::atomic<int64_t> next{0};
  parallel_workers(std::min(threads, parts * taps), [&](int64_t) {
    Matrix sums(outputs, inputs), sources(kGatheredPairs, inputs), upstream(kGatheredPairs, outputs);
    for (int64_t item; (item = next++) < parts * taps;) {
      const int64_t part = item / taps, tap = item % taps, end = table.targets * (part + 1) / parts;
      int64_t gathered = 0;
      const auto add_gathered = [&] {
        multiply(sums, sums.start(), upstream.left().transposed(), sources.right(), outputs, gathered);
        gathered = 0;
      };
      std::fill_n(sums.row(0), outputs * sums.stride, 0.0f);
      for (int64_t begin = table.targets * part / parts; begin < end; begin += kTileRows) {
        const TapPairs pairs(table, tap, begin, std::min(kTileRows, end - begin));
        for (int64_t p = 0; p < pairs.count; ++p) {
          pad_row(x + pairs.sources[p] * inputs, inputs, sources.row(gathered));
          pad_row(grad_y + (begin + pairs.targets[p]) * outputs, outputs, upstream.row(gathered));
          if (++gathered == kGatheredPairs) add_gathered();
        }
      }
      add_gathered();
      float* target = part ? later_parts.data() + (part - 1) * size : grad_weight;
      for (int64_t o = 0; o < outputs; ++o) copy_row(sums.row(o), inputs, target + (o * taps + tap) * inputs);
    }
  });
  parallel_for(parts > 1 ? size : 0, 4096, threads, [&](int64_t begin, int64_t end) {
    for (int64_t part = 0; part < parts - 1; ++part) {
      for (int64_t i = begin; i < end; ++i) grad_weight[i] += later_parts[part * size + i];
    }
  });
}

}  // namespace
}  // namespace sf

int sf_sparse_conv(const sf_neighbourhoods* table, const float* x, const float* weight, const float* bias,
                   int64_t outputs, int64_t transposed, float* y, int64_t threads) {
  return sf::guarded([&] { sf::convolve(*table, x, weight, bias, outputs, transposed != 0, y, threads); });
}

int sf_sparse_conv_weight_gradient(const sf_neighbourhoods* table, const float* x, const float* grad_y,
                                   int64_t outputs, float* grad_weight, int64_t threads) {
  return sf::guarded([&] { sf::weight_gradient(*table, x, grad_y, outputs, grad_weight, threads); });
}
