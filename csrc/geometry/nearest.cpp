// Exact k nearest neighbours within a radius.
//
// Keeping a sorted list up to date costs a mispredicted branch per candidate. Instead all points within a bound are
// collected and ranked once, without branches. The bound is guessed from the previous query; if it holds fewer than
// k points the search is repeated without a guess.
#include <cmath>
#include <cstring>
#include <tuple>

#include "common/errors.h"
#include "common/parallel.h"
#include "geometry/api.h"
#include "geometry/tree.h"

namespace sf {
namespace {

struct Candidates {
  Aligned<double> square;
  Aligned<int32_t> row;

  explicit Candidates(int64_t capacity) : square(capacity), row(capacity) {}
  std::pair<double, int32_t> at(int64_t i) const { return {square[i], row[i]}; }
};

class Search {
 public:
  Search(const Tree& tree, int64_t k, double limit)
      : tree_(tree),
        k_(k),
        crowd_(2 * k + kLanes),
        limit_(limit),
        guess_(limit),
        growth_(1 + 2.5 / std::sqrt(static_cast<double>(k))),
        found_(crowd_ + 2 * kLanes),
        ranked_(crowd_ + 2 * kLanes) {}

  // Returns how many neighbours there are. They lead found().
  int64_t run(const double* query) {
    query_ = query;
    collect(std::min(guess_, limit_), crowd_);
    if (count_ < k_ && guess_ < limit_) collect(limit_, k_);
    keep_nearest();
    guess_ = count_ == k_ ? found_.square[k_ - 1] * growth_ : limit_;
    return count_;
  }

  const Candidates& found() const { return found_; }

 private:
  static constexpr int32_t kFew = 128;

  void collect(double bound, int64_t tighten_at) {
    count_ = 0;
    bound_ = bound;
    bound_row_ = Tree::kNoRow;
    tighten_at_ = tighten_at;
    visit_node(tree_.top(), 0);
  }

  void visit_node(int height, int64_t index) {
    const Node& node = tree_.nodes[height][index];
    alignas(64) double squares[kLanes];
    const auto to_boxes = node.square_distances(query_);
    to_boxes.store(squares);
    LaneMask open = at_most(to_boxes, Doubles::all(bound_));
    while (open) {
      const int lane = wants_nearest(open) ? pop_nearest(open, squares) : pop_lane(open);
      if (squares[lane] > bound_ || (squares[lane] == bound_ && node.lowest_row[lane] > bound_row_)) continue;
      height ? visit_node(height - 1, index * kLanes + lane) : visit_leaf(tree_.leaves[index * kLanes + lane]);
      open &= at_most(to_boxes, Doubles::all(bound_));
    }
  }

  // Going to the nearest child first pays only when there is no guess or it proved too wide.
  SF_INLINE bool wants_nearest(LaneMask open) const {
    return (open & (open - 1)) && (tighten_at_ == k_ || bound_row_ != Tree::kNoRow);
  }

  static SF_INLINE int pop_nearest(LaneMask& open, const double* squares) {
    LaneMask rest = open;
    int nearest = pop_lane(rest);
    while (rest) {
      const int lane = pop_lane(rest);
      nearest = squares[lane] < squares[nearest] ? lane : nearest;
    }
    open ^= 1u << nearest;
    return nearest;
  }

  SF_INLINE void visit_leaf(const Leaf& leaf) {
    const auto squares = leaf.square_distances(query_);
    const LaneMask within = at_most(squares, Doubles::all(bound_));
    count_ += append(within, squares, leaf.row, &found_.square[count_], &found_.row[count_]);
    if (count_ < tighten_at_) return;
    keep_nearest();
    bound_ = found_.square[k_ - 1];
    bound_row_ = found_.row[k_ - 1];
    tighten_at_ = crowd_;
  }

  // Copies the chosen lanes, and may write up to a whole vector.
  static SF_INLINE int append(LaneMask chosen, const Doubles& squares, const int32_t* rows, double* to_squares,
                              int32_t* to_rows) {
#if defined(__AVX512F__)
    _mm512_storeu_pd(to_squares, _mm512_maskz_compress_pd(static_cast<__mmask8>(chosen), squares.part[0]));
    _mm512_storeu_pd(to_squares + _mm_popcnt_u32(chosen & 0xFF),
                     _mm512_maskz_compress_pd(static_cast<__mmask8>(chosen >> 8), squares.part[1]));
    _mm512_storeu_si512(to_rows, _mm512_maskz_compress_epi32(static_cast<__mmask16>(chosen), _mm512_loadu_si512(rows)));
    return _mm_popcnt_u32(chosen);
#else
    double values[kLanes];
    squares.store(values);
    int count = 0;
    for (; chosen; ++count) {
      const int lane = pop_lane(chosen);
      to_squares[count] = values[lane];
      to_rows[count] = rows[lane];
    }
    return count;
#endif
  }

  void keep_nearest() {
    count_ <= kFew ? rank_by_counting() : rank_by_sorting();
    std::swap(found_, ranked_);
    count_ = std::min(count_, k_);
  }

  // A candidate's rank is the number of smaller keys. A key is the leading bits of its square, made unique by the
  // candidate's place, so that sixteen compare at once; the rare pairs that this puts out of order are mended after.
  void rank_by_counting() {
    const int64_t count = count_;
    const double* square = found_.square.data();
    alignas(64) int32_t keys[kFew];
    for (int32_t first = 0; first < count; first += kLanes) {
      uint64_t bits[kLanes];
      std::memcpy(bits, square + first, sizeof bits);
      for (int32_t i = 0; i < kLanes; ++i) {
        keys[first + i] = (static_cast<int32_t>(bits[i] >> 32) & -kFew) | (first + i);
      }
    }
    for (int64_t first = 0; first < count; first += kLanes) {
      int32_t ranks[kLanes];
      count_smaller(keys, count, keys + first, ranks);
      for (int64_t i = 0; i < std::min<int64_t>(kLanes, count - first); ++i) {
        ranked_.square[ranks[i]] = square[first + i];
        ranked_.row[ranks[i]] = found_.row[first + i];
      }
    }
    for (int64_t next = 1; next < count; ++next) {
      for (int64_t i = next; i > 0 && ranked_.at(i) < ranked_.at(i - 1); --i) {
        std::swap(ranked_.square[i], ranked_.square[i - 1]);
        std::swap(ranked_.row[i], ranked_.row[i - 1]);
      }
    }
  }

  static SF_INLINE void count_smaller(const int32_t* keys, int64_t count, const int32_t* sixteen, int32_t* ranks) {
    int32_t sums[kLanes] = {};
    for (int64_t other = 0; other < count; ++other) {
#if defined(__GNUC__)
#pragma GCC unroll 1  // or GCC unrolls this loop and then fails to vectorise it
#endif
      for (int i = 0; i < kLanes; ++i) sums[i] += keys[other] < sixteen[i];
    }
    std::copy(sums, sums + kLanes, ranks);
  }

  void rank_by_sorting() {
    pairs_.clear();
    for (int64_t i = 0; i < count_; ++i) pairs_.push_back(found_.at(i));
    std::sort(pairs_.begin(), pairs_.end());
    for (int64_t i = 0; i < count_; ++i) std::tie(ranked_.square[i], ranked_.row[i]) = pairs_[i];
  }

  const Tree& tree_;
  const int64_t k_, crowd_;
  const double limit_;
  double guess_;
  const double growth_;
  Candidates found_, ranked_;
  std::vector<std::pair<double, int32_t>> pairs_;
  const double* query_ = nullptr;
  int64_t count_ = 0, tighten_at_ = 0;
  double bound_ = 0;  // Nothing after (bound_, bound_row_) can be among the nearest.
  int32_t bound_row_ = 0;
};

struct Queries {
  const double* xyz;
  const int64_t *visit, *labels;
  int64_t k;
  double limit;
  int32_t* rows;
  double* distances;

  // Answers the queries visited at begin..end-1 from a tree whose rows start at `first_key`.
  void answer(const Tree& tree, int64_t first_key, int64_t begin, int64_t end) const {
    Search search(tree, std::clamp<int64_t>(tree.size, 1, k), limit);
    for (int64_t place = begin; place < end; ++place) {
      const int64_t query = visit ? visit[place] : place;
      const int64_t count = tree.size ? search.run(xyz + 3 * query) : 0;
      const Candidates& found = search.found();
      for (int64_t i = 0; i < count; ++i) {
        const int64_t row = first_key + found.row[i];
        rows[query * k + i] = static_cast<int32_t>(labels ? labels[row] : row);
      }
      std::fill(rows + query * k + count, rows + query * k + k, -1);
      if (!distances) continue;
      for (int64_t i = 0; i < k; ++i) distances[query * k + i] = i < count ? std::sqrt(found.square[i]) : Tree::kFar;
    }
  }
};

}  // namespace
}  // namespace sf

int sf_nearest(const double* xyz, const int64_t* offsets, int64_t scenes, const int64_t* order,
               const double* queries, const int64_t* query_offsets, const int64_t* visit, int64_t k, double limit,
               const int64_t* labels, int32_t* rows, double* distances, int64_t threads) {
  return sf::guarded([&] {
    if (k == 0) return;
    const sf::Queries job{queries, visit, labels, k, limit, rows, distances};
    for (int64_t scene = 0; scene < scenes; ++scene) {
      const sf::Tree tree(xyz, order, offsets[scene], offsets[scene + 1]);
      const int64_t first = query_offsets[scene];
      sf::parallel_for(query_offsets[scene + 1] - first, 1024, threads, [&](int64_t begin, int64_t end) {
        job.answer(tree, offsets[scene], first + begin, first + end);
      });
    }
  });
}
