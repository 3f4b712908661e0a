// Space-filling curves and the neighbours of voxels.
#include "common/errors.h"
#include "common/parallel.h"
#include "geometry/api.h"

namespace sf {
namespace {

constexpr int kAxisBits = 21;
constexpr int64_t kBatch = 256;

// Moves bit b to bit 3b.
uint64_t spread(uint64_t bits) {
  bits = (bits | bits << 32) & 0x001F00000000FFFFu;
  bits = (bits | bits << 16) & 0x001F0000FF0000FFu;
  bits = (bits | bits << 8) & 0x100F00F00F00F00Fu;
  bits = (bits | bits << 4) & 0x10C30C30C30C30C3u;
  return (bits | bits << 2) & 0x1249249249249249u;
}

// Skilling's transform, one bit of a whole batch at a time so that the compiler vectorises it.
void to_hilbert(uint32_t (&axes)[3][kBatch], int depth) {
  for (int bit = depth - 1; bit > 0; --bit) {
    const uint32_t below = (1u << bit) - 1;
    for (auto& axis : axes) {
      for (int64_t i = 0; i < kBatch; ++i) {
        const uint32_t inverted = (0u - (axis[i] >> bit & 1)) & below;
        const uint32_t exchanged = (axes[0][i] ^ axis[i]) & (below ^ inverted);
        axis[i] ^= exchanged;
        axes[0][i] ^= exchanged | inverted;
      }
    }
  }
}

}  // namespace
}  // namespace sf

int sf_curve_codes(const int64_t* cells, int64_t count, int64_t hilbert, int64_t transposed, int64_t depth,
                   int64_t* codes) {
  uint32_t axes[3][sf::kBatch] = {};
  for (int64_t begin = 0; begin < count; begin += sf::kBatch) {
    const int64_t size = std::min(sf::kBatch, count - begin);
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t* column = cells + 3 * begin + (transposed && axis < 2 ? 1 - axis : axis);
      for (int64_t i = 0; i < size; ++i) axes[axis][i] = static_cast<uint32_t>(column[3 * i]);
    }
    if (hilbert) sf::to_hilbert(axes, static_cast<int>(depth));
    for (int64_t i = 0; i < size; ++i) {
      uint64_t code = sf::spread(axes[0][i]) << 2 | sf::spread(axes[1][i]) << 1 | sf::spread(axes[2][i]);
      for (int shift = 1; hilbert && shift < 64; shift *= 2) code ^= code >> shift;
      codes[begin + i] = static_cast<int64_t>(code);
    }
  }
  return SF_OK;
}

// As the keys rise, so does the start of each of the size^2 neighbouring columns: a cursor for each replaces a search.
int sf_voxel_neighbours(const int64_t* keys, const int64_t* rows, int64_t count, int64_t size, int32_t* table,
                        int64_t threads) {
  return sf::guarded([&] {
    const int64_t reach = size / 2, taps = size * size * size, y_step = int64_t{1} << sf::kAxisBits;
    sf::parallel_for(count, sf::kBatch, threads, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) std::fill_n(table + rows[i] * taps, taps, -1);
      for (int64_t column = 0; column < size * size; ++column) {
        const int64_t step = ((column / size - reach) * y_step + column % size - reach) * y_step - reach;
        int64_t cursor = std::lower_bound(keys, keys + count, keys[begin] + step) - keys;
        for (int64_t i = begin; i < end; ++i) {
          const int64_t lowest = keys[i] + step;
          while (cursor < count && keys[cursor] < lowest) ++cursor;
          int32_t* entries = table + rows[i] * taps + column * size;
          for (int64_t j = cursor; j < count && keys[j] - lowest < size; ++j) {
            entries[keys[j] - lowest] = static_cast<int32_t>(rows[j]);
          }
        }
      }
    });
  });
}
