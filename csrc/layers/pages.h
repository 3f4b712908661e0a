// Large results are fresh memory, and faulting it in 4 KB at a time can cost as much as computing it.
#pragma once

#include <cstdint>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace sf {

// Asks for huge pages behind an array that is about to be written in full. It is a hint, and null is ignored.
template <class T>
void prefer_huge_pages([[maybe_unused]] T* data, [[maybe_unused]] int64_t count) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + static_cast<uintptr_t>(count) * sizeof(T)) / kHugePage * kHugePage;
  if (data && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace sf
