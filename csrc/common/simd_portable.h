// Vec for any processor, as four groups of four floats; include simd.h instead. GCC and Clang turn a group into one
// NEON or SSE register. Other compilers get standard C++17, as does anyone who defines SF_STANDARD_CPP.
#pragma once

#include <cstring>

namespace sf {

constexpr int kRegisterVecs = 4;

#if defined(__GNUC__) && !defined(SF_STANDARD_CPP)
using Four = float __attribute__((vector_size(16)));
using FourInts = int32_t __attribute__((vector_size(16)));

SF_INLINE Four choose(FourInts condition, Four a, Four b) { return condition ? a : b; }
SF_INLINE FourInts truncate(Four a) { return __builtin_convertvector(a, FourInts); }
#else
template <class T>
struct Group {
  T lane[4];
  T operator[](int i) const { return lane[i]; }
};
using Four = Group<float>;
using FourInts = Group<int32_t>;

#define SF_LANEWISE(Result, Operand, op)                                 \
  inline Result operator op(Operand a, Operand b) {                      \
    return {{a[0] op b[0], a[1] op b[1], a[2] op b[2], a[3] op b[3]}};   \
  }
SF_LANEWISE(Four, Four, +)
SF_LANEWISE(Four, Four, -)
SF_LANEWISE(Four, Four, *)
SF_LANEWISE(Four, Four, /)
SF_LANEWISE(FourInts, Four, <)
SF_LANEWISE(FourInts, FourInts, &)
SF_LANEWISE(FourInts, FourInts, <<)
SF_LANEWISE(FourInts, FourInts, !=)
#undef SF_LANEWISE

inline Four choose(FourInts c, Four a, Four b) {
  return {{c[0] ? a[0] : b[0], c[1] ? a[1] : b[1], c[2] ? a[2] : b[2], c[3] ? a[3] : b[3]}};
}
inline FourInts truncate(Four a) { return {{int32_t(a[0]), int32_t(a[1]), int32_t(a[2]), int32_t(a[3])}}; }
#endif

template <class To>
SF_INLINE To read_as(const void* source) {
  To value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class From>
SF_INLINE void write_to(void* target, From value) {
  std::memcpy(target, &value, sizeof value);
}

SF_INLINE FourInts four_ints(int32_t x) { return FourInts{x, x, x, x}; }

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
  SF_INLINE void store_int(int32_t* p) const {
    write_to(p, truncate(a)), write_to(p + 4, truncate(b)), write_to(p + 8, truncate(c)), write_to(p + 12, truncate(d));
  }
};

SF_INLINE Four max(Four x, Four y) { return choose(y < x, x, y); }
SF_INLINE Four min(Four x, Four y) { return choose(x < y, x, y); }

SF_INLINE Vec operator+(Vec x, Vec y) { return {x.a + y.a, x.b + y.b, x.c + y.c, x.d + y.d}; }
SF_INLINE Vec operator-(Vec x, Vec y) { return {x.a - y.a, x.b - y.b, x.c - y.c, x.d - y.d}; }
SF_INLINE Vec operator*(Vec x, Vec y) { return {x.a * y.a, x.b * y.b, x.c * y.c, x.d * y.d}; }
SF_INLINE Vec operator/(Vec x, Vec y) { return {x.a / y.a, x.b / y.b, x.c / y.c, x.d / y.d}; }
SF_INLINE Vec fma(Vec x, Vec y, Vec z) { return x * y + z; }
SF_INLINE Vec max(Vec x, Vec y) { return {max(x.a, y.a), max(x.b, y.b), max(x.c, y.c), max(x.d, y.d)}; }
SF_INLINE Vec min(Vec x, Vec y) { return {min(x.a, y.a), min(x.b, y.b), min(x.c, y.c), min(x.d, y.d)}; }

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
using FourSums = Four;

SF_INLINE Four add_neighbours(Four x, Four y) { return Four{x[0], x[2], y[0], y[2]} + Four{x[1], x[3], y[1], y[3]}; }

SF_INLINE FourSums fold_four(Vec a, Vec b, Vec c, Vec d) {
  return add_neighbours(add_neighbours(fold(a), fold(b)), add_neighbours(fold(c), fold(d)));
}

SF_INLINE Vec finish_sums(FourSums a, FourSums b, FourSums c, FourSums d) { return {a, b, c, d}; }

SF_INLINE FourInts lane_bits(int first) { return FourInts{1 << first, 2 << first, 4 << first, 8 << first}; }

SF_INLINE LaneMask less(Vec x, Vec y) {
  const auto bits = [](Four left, Four right, int first) {
    const FourInts set = left < right;
    return (set[0] & 1) << first | (set[1] & 1) << (first + 1) | (set[2] & 1) << (first + 2) | (set[3] & 1) << (first + 3);
  };
  return static_cast<LaneMask>(bits(x.a, y.a, 0) | bits(x.b, y.b, 4) | bits(x.c, y.c, 8) | bits(x.d, y.d, 12));
}

SF_INLINE Vec select(LaneMask mask, Vec x, Vec y) {
  const auto set = [all = four_ints(static_cast<int32_t>(mask))](int first) {
    return (all & lane_bits(first)) != four_ints(0);
  };
  return {choose(set(0), x.a, y.a), choose(set(4), x.b, y.b), choose(set(8), x.c, y.c), choose(set(12), x.d, y.d)};
}

SF_INLINE Vec times_power_of_two(Vec v, Vec n) {
  const auto power = [](Four biased) {
    const FourInts bits = truncate(biased) << four_ints(23);
    return read_as<Four>(&bits);
  };
  const Vec biased = max(n + Vec::all(127.0f), Vec::all(0.0f));
  return v * Vec{power(biased.a), power(biased.b), power(biased.c), power(biased.d)};
}

}  // namespace sf
