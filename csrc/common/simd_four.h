// Four floats as one value; include simd.h instead. GCC and Clang keep them in one SSE or NEON register. Other compilers
// get standard C++17, as does anyone who defines SF_STANDARD_CPP.
#pragma once

#include <cstring>

namespace sf {

#if defined(__GNUC__) && !defined(SF_STANDARD_CPP)
using Four = float __attribute__((vector_size(16)));
using FourInts = int32_t __attribute__((vector_size(16)));
using FourBits = uint32_t __attribute__((vector_size(16)));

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
using FourBits = Group<uint32_t>;

#define SF_LANEWISE(Result, Operand, op)                                 \
  inline Result operator op(Operand a, Operand b) {                      \
    return {{a[0] op b[0], a[1] op b[1], a[2] op b[2], a[3] op b[3]}};   \
  }
SF_LANEWISE(Four, Four, +)
SF_LANEWISE(Four, Four, -)
SF_LANEWISE(Four, Four, *)
SF_LANEWISE(Four, Four, /)
SF_LANEWISE(FourInts, Four, <)
SF_LANEWISE(FourInts, FourInts, *)
SF_LANEWISE(FourInts, FourInts, &)
SF_LANEWISE(FourInts, FourInts, |)
SF_LANEWISE(FourInts, FourInts, !=)
SF_LANEWISE(FourBits, FourBits, <<)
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

}  // namespace sf
