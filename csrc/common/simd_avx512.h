// Vec on AVX-512; include simd.h instead.
#pragma once

// GCC 12 mistakes the deliberately undefined registers inside its own intrinsics for uninitialised variables.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic pop
#endif

namespace sf {

constexpr int kRegisterVecs = 32;

struct Vec {
  __m512 raw;

  static SF_INLINE __mmask16 first(int64_t n) { return static_cast<__mmask16>(n >= 16 ? 0xFFFF : (1 << n) - 1); }
  static SF_INLINE Vec all(float x) { return {_mm512_set1_ps(x)}; }
  static SF_INLINE Vec load(const float* p) { return {_mm512_loadu_ps(p)}; }
  static SF_INLINE Vec load(const float* p, int64_t n) { return {_mm512_maskz_loadu_ps(first(n), p)}; }
  SF_INLINE void store(float* p) const { _mm512_storeu_ps(p, raw); }
  SF_INLINE void store(float* p, int64_t n) const { n >= 16 ? store(p) : _mm512_mask_storeu_ps(p, first(n), raw); }
  SF_INLINE void store_int(int32_t* p, int32_t factor = 1) const {
    _mm512_storeu_si512(p, _mm512_mullo_epi32(_mm512_cvttps_epi32(raw), _mm512_set1_epi32(factor)));
  }
};

SF_INLINE Vec operator+(Vec a, Vec b) { return {_mm512_add_ps(a.raw, b.raw)}; }
SF_INLINE Vec operator-(Vec a, Vec b) { return {_mm512_sub_ps(a.raw, b.raw)}; }
SF_INLINE Vec operator*(Vec a, Vec b) { return {_mm512_mul_ps(a.raw, b.raw)}; }
SF_INLINE Vec operator/(Vec a, Vec b) { return {_mm512_div_ps(a.raw, b.raw)}; }
SF_INLINE Vec fma(Vec a, Vec b, Vec c) { return {_mm512_fmadd_ps(a.raw, b.raw, c.raw)}; }
SF_INLINE Vec max(Vec a, Vec b) { return {_mm512_max_ps(a.raw, b.raw)}; }
SF_INLINE Vec min(Vec a, Vec b) { return {_mm512_min_ps(a.raw, b.raw)}; }
SF_INLINE float sum(Vec v) { return _mm512_reduce_add_ps(v.raw); }
SF_INLINE float largest(Vec v) { return _mm512_reduce_max_ps(v.raw); }
SF_INLINE LaneMask less(Vec a, Vec b) { return _mm512_cmp_ps_mask(a.raw, b.raw, _CMP_LT_OQ); }

SF_INLINE Vec low_bits_as_exponent(Vec v) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(v.raw), 23))};
}

SF_INLINE Vec select(LaneMask mask, Vec a, Vec b) {
  return {_mm512_mask_blend_ps(static_cast<__mmask16>(mask), b.raw, a.raw)};
}

// A transposing tree: each step halves the number of vectors and of partial sums per input.
SF_INLINE Four sums(Vec a, Vec b, Vec c, Vec d) {
  const __m512 ab = _mm512_add_ps(_mm512_unpacklo_ps(a.raw, b.raw), _mm512_unpackhi_ps(a.raw, b.raw));
  const __m512 cd = _mm512_add_ps(_mm512_unpacklo_ps(c.raw, d.raw), _mm512_unpackhi_ps(c.raw, d.raw));
  const __m512 quarters = _mm512_add_ps(_mm512_shuffle_ps(ab, cd, 0x44), _mm512_shuffle_ps(ab, cd, 0xEE));
  const __m256 halves = _mm256_add_ps(_mm512_castps512_ps256(quarters), _mm512_extractf32x8_ps(quarters, 1));
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
  return read_as<Four>(&four);
}

}  // namespace sf
