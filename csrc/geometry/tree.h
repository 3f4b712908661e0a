// A tree of bounding boxes over one scene, sixteen wide, so that one vector operation tests all children of a node.
//
// Rounding is monotonic and boxes and points share one order of operations, so the computed distance to a box never
// exceeds that to a point in it: pruning is exact.
#pragma once

#include <vector>

#include "geometry/lanes.h"

namespace sf {

// along(axis, lane) gives a register of differences.
template <class Along>
SF_INLINE Doubles square_norms(Along&& along) {
  using namespace doubles;
  return Doubles::of(
      [&](int lane) { return add(add(square(along(0, lane)), square(along(1, lane))), square(along(2, lane))); });
}

// Unused lanes of leaves and nodes are infinitely far from everything.
struct alignas(64) Leaf {
  double xyz[3][kLanes];
  int32_t row[kLanes];  // within the scene

  SF_INLINE Doubles square_distances(const double* point) const {
    return square_norms([&](int axis, int lane) {
      return doubles::subtract(doubles::load(xyz[axis] + lane), doubles::all(point[axis]));
    });
  }
};

struct alignas(64) Node {
  double low[3][kLanes], high[3][kLanes];
  int32_t lowest_row[kLanes];

  SF_INLINE Doubles square_distances(const double* point) const {
    return square_norms([&](int axis, int lane) {
      const auto at = doubles::all(point[axis]);
      const auto above_low = doubles::max(at, doubles::load(low[axis] + lane));
      return doubles::subtract(doubles::min(above_low, doubles::load(high[axis] + lane)), at);
    });
  }
};

// Lane i of nodes[h][n] bounds nodes[h - 1][16 n + i], or leaves[16 n + i] for h = 0. The last height has one node.
struct Tree {
  static constexpr double kFar = std::numeric_limits<double>::infinity();
  static constexpr int32_t kNoRow = std::numeric_limits<int32_t>::max();

  int64_t size = 0;
  std::vector<Leaf> leaves;
  std::vector<std::vector<Node>> nodes;

  // Over rows begin..end-1 of xyz.
  Tree(const double* xyz, const int64_t* order, int64_t begin, int64_t end)
      : size(end - begin), leaves(vecs_for(size)) {
    if (size == 0) return;
    for (int64_t slot = 0; slot < round_to_lanes(size); ++slot) {
      Leaf& leaf = leaves[slot / kLanes];
      const bool used = slot < size;
      const int64_t row = used ? order[begin + slot] : 0;
      for (int axis = 0; axis < 3; ++axis) leaf.xyz[axis][slot % kLanes] = used ? xyz[3 * row + axis] : kFar;
      leaf.row[slot % kLanes] = used ? static_cast<int32_t>(row - begin) : kNoRow;
    }
    add_height(leaves, size, &Leaf::xyz, &Leaf::xyz, &Leaf::row);
    for (int64_t boxes = vecs_for(size); boxes > kLanes; boxes = vecs_for(boxes)) {
      add_height(nodes.back(), boxes, &Node::low, &Node::high, &Node::lowest_row);
    }
  }

  int top() const { return static_cast<int>(nodes.size()) - 1; }
  int32_t row_at(int32_t slot) const { return leaves[slot / kLanes].row[slot % kLanes]; }

 private:
  template <class Child, class Corner, class Rows>
  void add_height(const std::vector<Child>& children, int64_t used_lanes, Corner low, Corner high, Rows rows) {
    std::vector<Node> parents(vecs_for(children.size()));
    for (int64_t index = 0; index < round_to_lanes(children.size()); ++index) {
      Node& parent = parents[index / kLanes];
      const int64_t lane = index % kLanes, used = std::clamp<int64_t>(used_lanes - index * kLanes, 0, kLanes);
      const Child& child = children[used ? index : 0];
      for (int axis = 0; axis < 3; ++axis) {
        double lowest = kFar, highest = -kFar;
        for (int64_t i = 0; i < used; ++i) {
          lowest = std::min(lowest, (child.*low)[axis][i]);
          highest = std::max(highest, (child.*high)[axis][i]);
        }
        parent.low[axis][lane] = lowest;
        parent.high[axis][lane] = highest;
      }
      parent.lowest_row[lane] = used ? *std::min_element(child.*rows, child.*rows + used) : kNoRow;
    }
    nodes.push_back(std::move(parents));
  }
};

}  // namespace sf
