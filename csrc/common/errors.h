// Turns exceptions into error codes at the C boundary.
#pragma once

#include <new>
#include <stdexcept>

#include "common/api.h"

namespace sf {

int fail(int code, const char* message);

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Body>
int guarded(Body&& body) {
  try {
    body();
    return SF_OK;
  } catch (const std::bad_alloc&) {
    return fail(SF_OUT_OF_MEMORY, "the compiled kernel ran out of memory");
  } catch (const std::exception& error) {
    return fail(SF_BAD_ARGUMENT, error.what());
  }
}

}  // namespace sf
