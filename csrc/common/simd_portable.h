// Vec as four groups of four floats; include simd.h instead. What plain operators cannot say has a NEON form.
#pragma once

#ifdef SF_NEON
#include <arm_neon.h>
#endif

namespace sf {

SF_INLINE FourInts four_ints(int32_t x) { return FourInts{x, x, x, x}; }

SF_INLINE FourInts lane_bits(int first) { return FourInts{1 << first, 2 << first, 4 << first, 8 << first}; }

#ifdef SF_NEON
constexpr int kRegisterVecs = 8;

SF_INLINE Four fma(Four x, Four y, Four z) { return vfmaq_f32(z, x, y); }
SF_INLINE Four add_neighbours(Four x, Four y) { return vpaddq_f32(x, y); }
SF_INLINE int32_t sum(FourInts x) { return vaddvq_s32(x); }
#else
constexpr int kRegisterVecs = 4;

SF_INLINE Four fma(Four x, Four y, Four z) { return x * y + z; }
SF_INLINE Four add_neighbours(Four x, Four y) { return Four{x[0], x[2], y[0], y[2]} + Four{x[1], x[3], y[1], y[3]}; }
SF_INLINE int32_t sum(FourInts x) { return (x[0] + x[2]) + (x[1] + x[3]); }
#endif

struct Vec {
  Four a, b, c, d;

  static SF_INLINE Vec all(float x) {
    const Four four{x, x, x, x};
    return {four, four, four, four};
  }
  static SF_INLINE Vec load(const float* p) {
    return {read_as<Four>(p), read_as<Four>(p + 4), read_as<Four>(p + 8), read_as<Four>(p + 12)};
  }
  static SF_INLINE Vec load(const float* p, int64_t n) {
    if (n >= kLanes) return load(p);
    float padded[kLanes] = {};
    if (n > 0) std::memcpy(padded, p, static_cast<size_t>(n) * sizeof(float));
    return load(padded);
  }
  SF_INLINE void store(float* p) const { write_to(p, a), write_to(p + 4, b), write_to(p + 8, c), write_to(p + 12, d); }
  SF_INLINE void store(float* p, int64_t n) const {
    if (n >= kLanes) return store(p);
    float padded[kLanes];
    store(padded);
    if (n > 0) std::memcpy(p, padded, static_cast<size_t>(n) * sizeof(float));
  }
  SF_INLINE void store_int(int32_t* p, int32_t factor = 1) const {
    for (const Four four : {a, b, c, d}) write_to(p, truncate(four) * four_ints(factor)), p += 4;
  }
};

SF_INLINE Four max(Four x, Four y) { return choose(y < x, x, y); }
SF_INLINE Four min(Four x, Four y) { return choose(x < y, x, y); }

SF_INLINE Vec operator+(Vec x, Vec y) { return {x.a + y.a, x.b + y.b, x.c + y.c, x.d + y.d}; }
SF_INLINE Vec operator-(Vec x, Vec y) { return {x.a - y.a, x.b - y.b, x.c - y.c, x.d - y.d}; }
SF_INLINE Vec operator*(Vec x, Vec y) { return {x.a * y.a, x.b * y.b, x.c * y.c, x.d * y.d}; }
SF_INLINE Vec operator/(Vec x, Vec y) { return {x.a / y.a, x.b / y.b, x.c / y.c, x.d / y.d}; }
SF_INLINE Vec max(Vec x, Vec y) { return {max(x.a, y.a), max(x.b, y.b), max(x.c, y.c), max(x.d, y.d)}; }
SF_INLINE Vec min(Vec x, Vec y) { return {min(x.a, y.a), min(x.b, y.b), min(x.c, y.c), min(x.d, y.d)}; }

SF_INLINE Vec fma(Vec x, Vec y, Vec z) {
  return {fma(x.a, y.a, z.a), fma(x.b, y.b, z.b), fma(x.c, y.c, z.c), fma(x.d, y.d, z.d)};
}

SF_INLINE Four fold(Vec v) { return (v.a + v.b) + (v.c + v.d); }

SF_INLINE float sum(Vec v) {
  const Four four = fold(v);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

SF_INLINE float largest(Vec v) {
  const Four four = max(max(v.a, v.b), max(v.c, v.d));
  const Four two = max(four, Four{four[2], four[3], four[0], four[1]});
  return two[0] > two[1] ? two[0] : two[1];
}

// A transposing tree: each step halves the number of vectors and of partial sums per input.
SF_INLINE Four sums(Vec a, Vec b, Vec c, Vec d) {
  return add_neighbours(add_neighbours(fold(a), fold(b)), add_neighbours(fold(c), fold(d)));
}

SF_INLINE LaneMask less(Vec x, Vec y) {
  const auto bits = [](Four left, Four right, int first) { return (left < right) & lane_bits(first); };
  return static_cast<LaneMask>(sum(bits(x.a, y.a, 0) | bits(x.b, y.b, 4) | bits(x.c, y.c, 8) | bits(x.d, y.d, 12)));
}

SF_INLINE Vec select(LaneMask mask, Vec x, Vec y) {
  const auto set = [all = four_ints(static_cast<int32_t>(mask))](int first) {
    return (all & lane_bits(first)) != four_ints(0);
  };
  return {choose(set(0), x.a, y.a), choose(set(4), x.b, y.b), choose(set(8), x.c, y.c), choose(set(12), x.d, y.d)};
}

SF_INLINE Vec low_bits_as_exponent(Vec v) {
  const auto shift = [](Four four) {
    const FourBits bits = read_as<FourBits>(&four) << FourBits{23, 23, 23, 23};
    return read_as<Four>(&bits);
  };
  return {shift(v.a), shift(v.b), shift(v.c), shift(v.d)};
}

}  // namespace sf
