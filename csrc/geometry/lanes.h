// Sixteen doubles as one value. Geometry is computed in double, where the differences and squares of float coordinates
// are all but exact: scans lie on grids and are full of near ties, which float would decide by its rounding errors.
#pragma once

#include <algorithm>

#include "common/simd.h"

#if defined(_MSC_VER)
#include <intrin.h>
#endif

namespace sf {
namespace doubles {

#if defined(__AVX512F__)
using Register = __m512d;
SF_INLINE Register all(double x) { return _mm512_set1_pd(x); }
SF_INLINE Register load(const double* p) { return _mm512_loadu_pd(p); }
SF_INLINE void store(double* p, Register a) { _mm512_storeu_pd(p, a); }
SF_INLINE Register add(Register a, Register b) { return _mm512_add_pd(a, b); }
SF_INLINE Register subtract(Register a, Register b) { return _mm512_sub_pd(a, b); }
SF_INLINE Register square(Register a) { return _mm512_mul_pd(a, a); }
SF_INLINE Register max(Register a, Register b) { return _mm512_max_pd(a, b); }
SF_INLINE Register min(Register a, Register b) { return _mm512_min_pd(a, b); }
SF_INLINE LaneMask less(Register a, Register b) { return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ); }
SF_INLINE double largest(Register a) { return _mm512_reduce_max_pd(a); }
#elif defined(__AVX2__)
using Register = __m256d;
SF_INLINE Register all(double x) { return _mm256_set1_pd(x); }
SF_INLINE Register load(const double* p) { return _mm256_loadu_pd(p); }
SF_INLINE void store(double* p, Register a) { _mm256_storeu_pd(p, a); }
SF_INLINE Register add(Register a, Register b) { return _mm256_add_pd(a, b); }
SF_INLINE Register subtract(Register a, Register b) { return _mm256_sub_pd(a, b); }
SF_INLINE Register square(Register a) { return _mm256_mul_pd(a, a); }
SF_INLINE Register max(Register a, Register b) { return _mm256_max_pd(a, b); }
SF_INLINE Register min(Register a, Register b) { return _mm256_min_pd(a, b); }
SF_INLINE LaneMask less(Register a, Register b) { return _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_LT_OQ)); }
SF_INLINE double largest(Register a) {
  const __m128d two = _mm_max_pd(_mm256_castpd256_pd128(a), _mm256_extractf128_pd(a, 1));
  return _mm_cvtsd_f64(_mm_max_sd(two, _mm_unpackhi_pd(two, two)));
}
#elif defined(SF_NEON)
using Register = float64x2_t;
SF_INLINE Register all(double x) { return vdupq_n_f64(x); }
SF_INLINE Register load(const double* p) { return vld1q_f64(p); }
SF_INLINE void store(double* p, Register a) { vst1q_f64(p, a); }
SF_INLINE Register add(Register a, Register b) { return vaddq_f64(a, b); }
SF_INLINE Register subtract(Register a, Register b) { return vsubq_f64(a, b); }
SF_INLINE Register square(Register a) { return vmulq_f64(a, a); }
SF_INLINE Register max(Register a, Register b) { return vbslq_f64(vcgtq_f64(a, b), a, b); }
SF_INLINE Register min(Register a, Register b) { return vbslq_f64(vcltq_f64(a, b), a, b); }
SF_INLINE LaneMask less(Register a, Register b) { return vaddvq_u64(vandq_u64(vcltq_f64(a, b), uint64x2_t{1, 2})); }
SF_INLINE double largest(Register a) { return vmaxvq_f64(a); }
#else
using Register = double;
SF_INLINE Register all(double x) { return x; }
SF_INLINE Register load(const double* p) { return *p; }
SF_INLINE void store(double* p, Register a) { *p = a; }
SF_INLINE Register add(Register a, Register b) { return a + b; }
SF_INLINE Register subtract(Register a, Register b) { return a - b; }
SF_INLINE Register square(Register a) { return a * a; }
SF_INLINE Register max(Register a, Register b) { return a > b ? a : b; }
SF_INLINE Register min(Register a, Register b) { return a < b ? a : b; }
SF_INLINE LaneMask less(Register a, Register b) { return a < b; }
SF_INLINE double largest(Register a) { return a; }
#endif

}  // namespace doubles

struct Doubles {
  static constexpr int kWidth = sizeof(doubles::Register) / sizeof(double), kParts = kLanes / kWidth;
  doubles::Register part[kParts];

  // Lanes i.. of the result are make(i), a register at a time.
  template <class Make>
  static SF_INLINE Doubles of(Make&& make) {
    Doubles result;
    for (int i = 0; i < kParts; ++i) result.part[i] = make(i * kWidth);
    return result;
  }
  static SF_INLINE Doubles all(double x) {
    return of([&](int) { return doubles::all(x); });
  }
  static SF_INLINE Doubles load(const double* p) {
    return of([&](int lane) { return doubles::load(p + lane); });
  }
  SF_INLINE void store(double* p) const {
    for (int i = 0; i < kParts; ++i) doubles::store(p + i * kWidth, part[i]);
  }
};

SF_INLINE Doubles min(const Doubles& a, const Doubles& b) {
  return Doubles::of([&](int lane) {
    return doubles::min(a.part[lane / Doubles::kWidth], b.part[lane / Doubles::kWidth]);
  });
}

SF_INLINE double largest(const Doubles& a) {
  doubles::Register result = a.part[0];
  for (int i = 1; i < Doubles::kParts; ++i) result = doubles::max(result, a.part[i]);
  return doubles::largest(result);
}

SF_INLINE LaneMask less(const Doubles& a, const Doubles& b) {
  LaneMask mask = 0;
  for (int i = 0; i < Doubles::kParts; ++i) mask |= doubles::less(a.part[i], b.part[i]) << (i * Doubles::kWidth);
  return mask;
}

SF_INLINE LaneMask at_most(const Doubles& a, const Doubles& b) { return less(b, a) ^ first_lanes(kLanes); }

// Removes the lowest lane from a mask that is not empty and returns it.
SF_INLINE int pop_lane(LaneMask& mask) {
#if defined(_MSC_VER)
  unsigned long lane;
  _BitScanForward(&lane, mask);
#else
  const int lane = __builtin_ctz(mask);
#endif
  mask &= mask - 1;
  return static_cast<int>(lane);
}

}  // namespace sf
