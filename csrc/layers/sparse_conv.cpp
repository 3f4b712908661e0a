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

struct Pair {
  int32_t target, source;  // The target counts from the tile's first row.
};

// Row tile `index` of `tiles` near-equal ones.
RowRange tile_rows(const sf_neighbourhoods& table, int64_t index, int64_t tiles) {
  return {table.targets * index / tiles, table.targets * (index + 1) / tiles};
}

// The occupied pairs of a tile of rows, by tap.
class TilePairs {
 public:
  void load(const sf_neighbourhoods& table, RowRange rows) {
    const int64_t taps = table.k, count = rows.end - rows.begin;
    const int32_t* entries = table.rows + rows.begin * taps;
    // Reading the tile in order first brings it into the cache several times faster than its columns would.
    int32_t highest = -1;
    size_t occupied = 0;
    for (int64_t i = 0; i < count * taps; ++i) highest = std::max(highest, entries[i]), occupied += entries[i] >= 0;
    require(highest < table.sources, "the table holds a row out of range");
    pairs_.resize(occupied + 1);
    starts_.assign(1, 0);
    Pair* next = pairs_.data();
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int32_t i = 0; i < count; ++i) {  // Without a branch, which occupancy would defeat.
        const int32_t source = entries[i * taps + tap];
        *next = {i, source};
        next += source >= 0;
      }
      starts_.push_back(next - pairs_.data());
    }
  }

  int64_t count(int64_t tap) const { return starts_[tap + 1] - starts_[tap]; }
  const Pair* of(int64_t tap) const { return pairs_.data() + starts_[tap]; }

 private:
  std::vector<Pair> pairs_;
  std::vector<int64_t> starts_;
};

template <int Vectors>
SF_NOINLINE void add_strip(const Pair* pairs, int64_t count, const float* x, int64_t channels, const Right& right,
                           float* sums, int64_t stride) {
  const Right weights{right.data, kLanes, right.vector_stride};
  for_pieces<kBlockRows>(0, count, [&](auto size, int64_t first) SF_INLINE_LAMBDA {
    const auto left_row = [&](int i) SF_INLINE_LAMBDA { return x + pairs[first + i].source * channels; };
    const auto finish = [&](int i, int v, Vec sum) SF_INLINE_LAMBDA {
      add_to(sums + pairs[first + i].target * stride + v * kLanes, sum);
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
    TilePairs pairs;
    for (int64_t item; (item = next++) < row_tiles * column_tiles;) {
      const RowRange tile = tile_rows(table, item % row_tiles, row_tiles);
      const int64_t begin = tile.begin, rows = tile.end - begin;
      const int64_t column = item / row_tiles * kTileColumns, columns = std::min(kTileColumns, outputs - column);
      for_vectors(columns, [&](int64_t c, int64_t lanes) {
        const Vec start = bias ? Vec::load(bias + column + c, lanes) : Vec::all(0.0f);
        for (int64_t i = 0; i < rows; ++i) start.store(sums.row(i) + c);
      });
      pairs.load(table, tile);
      for (int64_t tap = 0; tap < taps; ++tap) {
        if (pairs.count(tap) == 0) continue;
        weights.load(tap_weights(tap, column), inputs, columns);
        for_strips(columns, [&](auto size, int64_t vector) {
          add_strip<decltype(size)::value>(pairs.of(tap), pairs.count(tap), x, inputs, weights.right().from(0, vector),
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
  const int64_t row_tiles = pieces(table.targets, kTileRows);
  std::vector<TilePairs> tiles(static_cast<size_t>(row_tiles));
  parallel_for(row_tiles, 1, threads, [&](int64_t t, int64_t) {
    tiles[t].load(table, tile_rows(table, t, row_tiles));
  });
  std::vector<float> later_parts(static_cast<size_t>((parts - 1) * size));
  std::atomic<int64_t> next{0};
  parallel_workers(std::min(threads, parts * taps), [&](int64_t) {
    Matrix sums(outputs, inputs), sources(kGatheredPairs, inputs), upstream(kGatheredPairs, outputs);
    for (int64_t item; (item = next++) < parts * taps;) {
      const int64_t part = item / taps, tap = item % taps;
      int64_t gathered = 0;
      const auto add_gathered = [&] {
        multiply(sums, sums.start(), upstream.left().transposed(), sources.right(), outputs, gathered);
        gathered = 0;
      };
      std::fill_n(sums.row(0), outputs * sums.stride, 0.0f);
      for (int64_t t = row_tiles * part / parts; t < row_tiles * (part + 1) / parts; ++t) {
        const float* tile_grad_y = grad_y + tile_rows(table, t, row_tiles).begin * outputs;
        for (const Pair *pair = tiles[t].of(tap), *end = pair + tiles[t].count(tap); pair != end; ++pair) {
          pad_row(x + pair->source * inputs, inputs, sources.row(gathered));
          pad_row(tile_grad_y + pair->target * outputs, outputs, upstream.row(gathered));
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
