// Sixteen floats as one value: one AVX-512 register, two AVX2 registers, or four NEON or SSE registers.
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
#define SF_UNROLL
#define SF_NOINLINE __declspec(noinline)
#define SF_PREFETCH(address) static_cast<void>(address)
#else
#define SF_INLINE inline __attribute__((always_inline))
#define SF_INLINE_LAMBDA __attribute__((always_inline))
#define SF_UNROLL _Pragma("GCC unroll 16")
#define SF_NOINLINE __attribute__((noinline))
#define SF_PREFETCH(address) __builtin_prefetch(address, 0, 2)
#endif

namespace sf {
constexpr int kLanes = 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
using LaneMask = uint32_t;  // Bit i stands for lane i.
}  // namespace sf

#if defined(__aarch64__) && defined(__GNUC__) && !defined(SF_STANDARD_CPP)
#define SF_NEON  // Every 64-bit Arm processor has it, so it belongs to the portable library there.
#endif

#include "common/simd_four.h"

// Each of these defines Vec, with:
//   Vec::all(x), Vec::load(p), Vec::load(p, n) (zeros after n lanes), store(p), store(p, n)
//   store_int(p, factor = 1): each lane truncated, then multiplied
//   + - * /, fma(a, b, c) = a * b + c, max(a, b) and min(a, b) (b where either is NaN), sum(v), largest(v)
//   less(a, b) -> LaneMask, select(mask, a, b), low_bits_as_exponent(v) (each lane's bits << 23)
//   sums(a, b, c, d) -> Four: the sum of each, in the same order of additions for all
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
SF_INLINE void add_to(float* target, Vec value) { (Vec::load(target) + value).store(target); }

// e^x for x up to 88, to 3e-7 + 4e-8 |x| of its value. Below -87.7 it is exactly 0, so -inf gives 0; NaN stays NaN.
SF_INLINE Vec exp(Vec x) {
  // Adding 1.5 * 2^23 leaves the nearest integer n in the low bits, and 127 is the bias of an exponent.
  const Vec rounder = Vec::all(12582912.0f + 127.0f), log2_e = Vec::all(1.44269504f);
  x = max(Vec::all(-88.0f), x);
  const Vec biased = fma(x, log2_e, rounder);
  const Vec rest = fma(x, log2_e, rounder - biased);  // e^x = 2^n 2^rest
  Vec series = Vec::all(0.00132647273f);
  for (const float term : {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.0f}) {
    series = fma(series, rest, Vec::all(term));
  }
  return series * low_bits_as_exponent(biased);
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
