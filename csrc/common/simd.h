// Sixteen floats as one value: one AVX-512 register, two AVX2 registers, or an array for the compiler to vectorise.
// Kernels are written once against this type.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <new>
#include <vector>

#if defined(_MSC_VER)
#define SF_INLINE __forceinline
#define SF_INLINE_LAMBDA
#else
#define SF_INLINE inline __attribute__((always_inline))
#define SF_INLINE_LAMBDA __attribute__((always_inline))
#endif

namespace sf {
constexpr int kLanes = 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
using LaneMask = uint32_t;  // Bit i stands for lane i.
}  // namespace sf

// Each of these defines Vec, with:
//   Vec::all(x), Vec::load(p), Vec::load(p, n) (zeros after n lanes), store(p), store(p, n), store_int(p) (truncates)
//   + - * /, fma(a, b, c) = a * b + c, max(a, b) and min(a, b) (b where either is NaN), sum(v), largest(v)
//   less(a, b) -> LaneMask, select(mask, a, b), times_power_of_two(v, n) (n in -127..127; 0 at -127)
//   finish_sums of four fold_four(a, b, c, d): the sums of sixteen Vecs, one in each lane
//   kRegisterVecs, the number of Vecs that the registers hold
#if defined(__AVX512F__)
#include "common/simd_avx512.h"
#elif defined(__AVX2__)
#include "common/simd_avx2.h"
#else
#include "common/simd_portable.h"
#endif

namespace sf {

SF_INLINE Vec& operator+=(Vec& a, Vec b) { return a = a + b; }

// e^x for x up to 88, within about 2 ulp. Below -87.7 it is exactly 0, so -inf gives 0; NaN stays NaN.
SF_INLINE Vec exp(Vec x) {
  const Vec lowest = Vec::all(-88.0f), rounder = Vec::all(12582912.0f);  // Adding 1.5 * 2^23 rounds to an integer.
  x = min(Vec::all(88.0f), max(lowest, x));
  const Vec n = fma(x, Vec::all(1.44269504f), rounder) - rounder;
  const Vec r = fma(n, Vec::all(2.12194440e-4f), fma(n, Vec::all(-0.693359375f), x));  // x - n ln 2, in two parts
  Vec series = Vec::all(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, Vec::all(term));
  }
  return times_power_of_two(series, n);
}

constexpr int64_t vecs_for(int64_t floats) { return (floats + kLanes - 1) / kLanes; }
constexpr int64_t round_to_lanes(int64_t floats) { return vecs_for(floats) * kLanes; }
constexpr LaneMask first_lanes(int64_t count) { return count >= kLanes ? 0xFFFFu : (1u << count) - 1u; }

// Scratch that starts on a cache line, so that no load of a Vec straddles two.
template <class T>
struct CacheLineAllocator {
  using value_type = T;
  CacheLineAllocator() = default;
  template <class U>
  CacheLineAllocator(const CacheLineAllocator<U>&) {}
  T* allocate(size_t count) { return static_cast<T*>(::operator new(count * sizeof(T), std::align_val_t{64})); }
  void deallocate(T* data, size_t) { ::operator delete(data, std::align_val_t{64}); }
  bool operator==(const CacheLineAllocator&) const { return true; }
  bool operator!=(const CacheLineAllocator&) const { return false; }
};

template <class T>
using Aligned = std::vector<T, CacheLineAllocator<T>>;

}  // namespace sf
