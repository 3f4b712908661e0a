// Exact farthest point sampling. A point's gap is its squared distance to the picks so far. Each subtree remembers its
// largest gap, and a new pick only enters subtrees whose box is nearer than that.
#include "common/errors.h"
#include "common/parallel.h"
#include "geometry/api.h"
#include "geometry/tree.h"

namespace sf {
namespace {

class Sampler {
 public:
  explicit Sampler(const Tree& tree) : tree_(tree), gaps_(tree.nodes.size() + 1), slots_(gaps_.size()) {
    int64_t used = tree.size;
    for (size_t height = 0; height < gaps_.size(); ++height, used = vecs_for(used)) {
      gaps_[height].assign(used, Tree::kFar);
      gaps_[height].resize(round_to_lanes(used), -1.0);
      slots_[height].resize(round_to_lanes(used));
    }
    for (int32_t slot = 0; slot < tree.size; ++slot) slots_[0][slot] = slot;
  }

  // Writes rows within the scene, starting from the point of row 0.
  void sample(const double* first_point, int64_t count, int64_t* picks) {
    std::copy(first_point, first_point + 3, pick_);
    picks[0] = 0;
    for (int64_t done = 1; done < count; ++done) {
      const Farthest next = update_node(tree_.top(), 0);
      if (next.gap == 0) return take_copies(done, count, picks);
      const Leaf& leaf = tree_.leaves[next.slot / kLanes];
      for (int axis = 0; axis < 3; ++axis) pick_[axis] = leaf.xyz[axis][next.slot % kLanes];
      picks[done] = leaf.row[next.slot % kLanes];
    }
  }

 private:
  struct Farthest {
    double gap;
    int32_t slot;
  };

  Farthest update_node(int height, int64_t index) {
    double* gaps = &gaps_[height + 1][index * kLanes];
    int32_t* slots = &slots_[height + 1][index * kLanes];
    LaneMask reached = less(tree_.nodes[height][index].square_distances(pick_), Doubles::load(gaps));
    while (reached) {
      const int lane = pop_lane(reached);
      const int64_t child = index * kLanes + lane;
      const Farthest farthest = height ? update_node(height - 1, child) : update_leaf(child);
      gaps[lane] = farthest.gap;
      slots[lane] = farthest.slot;
    }
    return farthest_of(Doubles::load(gaps), slots);
  }

  SF_INLINE Farthest update_leaf(int64_t index) {
    double* stored = &gaps_[0][index * kLanes];
    const auto gaps = min(Doubles::load(stored), tree_.leaves[index].square_distances(pick_));
    gaps.store(stored);
    return farthest_of(gaps, &slots_[0][index * kLanes]);
  }

  SF_INLINE Farthest farthest_of(const Doubles& gaps, const int32_t* slots) const {
    const double gap = largest(gaps);
    LaneMask tied = at_most(Doubles::all(gap), gaps);
    int32_t slot = slots[pop_lane(tied)];
    while (tied) {
      const int32_t other = slots[pop_lane(tied)];
      if (tree_.row_at(other) < tree_.row_at(slot)) slot = other;
    }
    return {gap, slot};
  }

  // Only copies of picks are left, and they all tie.
  void take_copies(int64_t done, int64_t count, int64_t* picks) const {
    std::vector<bool> picked(tree_.size);
    for (int64_t i = 0; i < done; ++i) picked[picks[i]] = true;
    for (int64_t row = 0; done < count; ++row) {
      if (!picked[row]) picks[done++] = row;
    }
  }

  const Tree& tree_;
  // Entry 0 has a value per point, entry h + 1 one per lane of the nodes of height h. Unused lanes have a gap of -1.
  std::vector<Aligned<double>> gaps_;
  std::vector<std::vector<int32_t>> slots_;
  double pick_[3] = {};
};

}  // namespace
}  // namespace sf

int sf_farthest_point_sample(const double* xyz, const int64_t* offsets, int64_t scenes,
                             const int64_t* order, const int64_t* pick_offsets, int64_t* picks, int64_t threads) {
  return sf::guarded([&] {
    sf::parallel_for(scenes, 1, threads, [&](int64_t scene, int64_t) {
      const int64_t begin = offsets[scene], count = pick_offsets[scene + 1] - pick_offsets[scene];
      if (count == 0) return;
      sf::require(count > 0 && count <= offsets[scene + 1] - begin, "more picks than points");
      const sf::Tree tree(xyz, order, begin, offsets[scene + 1]);
      int64_t* scene_picks = picks + pick_offsets[scene];
      sf::Sampler(tree).sample(xyz + 3 * begin, count, scene_picks);
      for (int64_t i = 0; i < count; ++i) scene_picks[i] += begin;
    });
  });
}
