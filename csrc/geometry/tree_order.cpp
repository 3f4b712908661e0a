// The order of a k-d tree's leaves. Splits are by count, so depth and cost do not depend on the extent of the points.
#include "common/errors.h"
#include "common/parallel.h"
#include "geometry/api.h"
#include "geometry/lanes.h"

namespace sf {
namespace {

struct Point {
  double xyz[3];
  int32_t row;
};

// Equal coordinates are ordered by row, so that a search among many copies of a point meets the lowest rows first.
SF_INLINE bool before(const Point& a, const Point& b, int axis) {
  return (a.xyz[axis] < b.xyz[axis]) | ((a.xyz[axis] == b.xyz[axis]) & (a.row < b.row));
}

// Judged from a sample: any axis is correct, and a good one is only faster.
int widest_axis(const Point* points, int64_t count) {
  Point low = points[0], high = points[0];
  for (int64_t i = 0, stride = count / kLanes; i < count; i += stride) {
    for (int axis = 0; axis < 3; ++axis) {
      low.xyz[axis] = std::min(low.xyz[axis], points[i].xyz[axis]);
      high.xyz[axis] = std::max(high.xyz[axis], points[i].xyz[axis]);
    }
  }
  const double extent[3] = {high.xyz[0] - low.xyz[0], high.xyz[1] - low.xyz[1], high.xyz[2] - low.xyz[2]};
  return static_cast<int>(std::max_element(extent, extent + 3) - extent);
}

// Splits around a median of three and returns its place. The loop has no branch that depends on the data.
Point* partition(Point* begin, Point* end, int axis) {
  Point *a = begin + (end - begin) / 4, *b = begin + (end - begin) / 2, *c = end - 1;
  const bool a_first = before(*a, *b, axis);
  Point* median = a_first == before(*b, *c, axis) ? b : a_first == before(*a, *c, axis) ? c : a;
  std::swap(*median, end[-1]);
  const Point pivot = end[-1];
  Point* border = begin;
  for (Point* next = begin; next != end - 1; ++next) {
    const bool lower = before(*next, pivot, axis);
    std::swap(*next, *border);
    border += lower;
  }
  std::swap(*border, end[-1]);
  return border;
}

// Moves the lowest points along the axis in front of `cut`.
void split(Point* begin, Point* cut, Point* end, int axis) {
  for (int64_t budget = 8 * (end - begin); begin < cut && cut < end; budget -= end - begin) {
    if (budget < 0) {  // The pivots were bad: leave it to a method with a guarantee.
      return std::nth_element(begin, cut, end, [&](const auto& a, const auto& b) { return before(a, b, axis); });
    }
    Point* pivot = partition(begin, end, axis);
    if (pivot < cut) {
      begin = pivot + 1;
    } else {
      end = pivot;
    }
  }
}

// Cuts fall on multiples of the capacity of a child, so that every leaf and node of Tree is a cell of the k-d tree.
void arrange(Point* points, int64_t count, int64_t threads) {
  if (count <= kLanes) return;
  int64_t capacity = kLanes;
  while (capacity * kLanes < count) capacity *= kLanes;
  const int64_t cut = (count + capacity - 1) / capacity / 2 * capacity;
  split(points, points + cut, points + count, widest_axis(points, count));
  const auto arrange_side = [&](int64_t side) { arrange(points + side * cut, side ? count - cut : cut, 1); };
  if (threads > 1 && count > 16384) return parallel_workers(2, arrange_side);
  arrange_side(0);
  arrange_side(1);
}

void order_scene(const double* xyz, int64_t begin, int64_t end, int64_t* order, int64_t threads) {
  std::vector<Point> points;
  points.reserve(end - begin);
  for (int64_t row = begin; row < end; ++row) {
    points.push_back({{xyz[3 * row], xyz[3 * row + 1], xyz[3 * row + 2]}, static_cast<int32_t>(row - begin)});
  }
  arrange(points.data(), end - begin, threads);
  for (int64_t row = begin; row < end; ++row) order[row] = begin + points[row - begin].row;
}

}  // namespace
}  // namespace sf

int sf_tree_order(const double* xyz, const int64_t* offsets, int64_t scenes, int64_t* order, int64_t threads) {
  return sf::guarded([&] {
    sf::parallel_for(scenes, 1, threads, [&](int64_t scene, int64_t) {
      sf::order_scene(xyz, offsets[scene], offsets[scene + 1], order, scenes == 1 ? threads : 1);
    });
  });
}
