// Vec in standard C++17, as loops that compilers turn into NEON or SSE; include simd.h instead.
#pragma once

#include <cstring>

namespace sf {

constexpr int kRegisterVecs = 4;

struct Vec {
  float lane[kLanes];

  template <class Lane>
  static SF_INLINE Vec of(Lane&& value) {
    Vec v;
    for (int i = 0; i < kLanes; ++i) v.lane[i] = value(i);
    return v;
  }
  static SF_INLINE Vec all(float x) { return of([&](int) { return x; }); }
  static SF_INLINE Vec load(const float* p) { return of([&](int i) { return p[i]; }); }
  static SF_INLINE Vec load(const float* p, int64_t n) {
    if (n >= kLanes) return load(p);
    Vec v = all(0.0f);
    if (n > 0) std::memcpy(v.lane, p, static_cast<size_t>(n) * sizeof(float));
    return v;
  }
  SF_INLINE void store(float* p) const {
    for (int i = 0; i < kLanes; ++i) p[i] = lane[i];
  }
  SF_INLINE void store(float* p, int64_t n) const {
    if (n >= kLanes) return store(p);
    if (n > 0) std::memcpy(p, lane, static_cast<size_t>(n) * sizeof(float));
  }
  SF_INLINE void store_int(int32_t* p) const {
    for (int i = 0; i < kLanes; ++i) p[i] = static_cast<int32_t>(lane[i]);
  }
};

SF_INLINE Vec operator+(Vec a, Vec b) { return Vec::of([&](int i) { return a.lane[i] + b.lane[i]; }); }
SF_INLINE Vec operator-(Vec a, Vec b) { return Vec::of([&](int i) { return a.lane[i] - b.lane[i]; }); }
SF_INLINE Vec operator*(Vec a, Vec b) { return Vec::of([&](int i) { return a.lane[i] * b.lane[i]; }); }
SF_INLINE Vec operator/(Vec a, Vec b) { return Vec::of([&](int i) { return a.lane[i] / b.lane[i]; }); }
SF_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

SF_INLINE Vec max(Vec a, Vec b) {
  return Vec::of([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}

SF_INLINE Vec min(Vec a, Vec b) {
  return Vec::of([&](int i) { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
}

SF_INLINE float sum(Vec v) {
  float four[4];
  for (int i = 0; i < 4; ++i) four[i] = (v.lane[i] + v.lane[i + 4]) + (v.lane[i + 8] + v.lane[i + 12]);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

SF_INLINE float largest(Vec v) {
  float result = v.lane[0];
  for (const float x : v.lane) result = x > result ? x : result;
  return result;
}

SF_INLINE Vec sum_each(const Vec* v) { return Vec::of([&](int i) { return sum(v[i]); }); }

SF_INLINE LaneMask less(Vec a, Vec b) {
  LaneMask mask = 0;
  for (int i = 0; i < kLanes; ++i) mask |= static_cast<LaneMask>(a.lane[i] < b.lane[i]) << i;
  return mask;
}

SF_INLINE LaneMask nonzero_bytes(const uint8_t* p) {
  LaneMask mask = 0;
  for (int i = 0; i < kLanes; ++i) mask |= static_cast<LaneMask>(p[i] != 0) << i;
  return mask;
}

SF_INLINE Vec select(LaneMask mask, Vec a, Vec b) {
  return Vec::of([&](int i) { return mask >> i & 1 ? a.lane[i] : b.lane[i]; });
}

SF_INLINE Vec times_power_of_two(Vec v, Vec n) {
  // Adding 2^23 leaves the biased exponent in the low bits, without a float-to-int cast that NaN would make undefined.
  Vec power = n + Vec::all(8388608.0f + 127.0f);
  uint32_t bits[kLanes];
  std::memcpy(bits, power.lane, sizeof bits);
  for (uint32_t& word : bits) word <<= 23;
  std::memcpy(power.lane, bits, sizeof bits);
  return v * power;
}

}  // namespace sf
