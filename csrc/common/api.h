// What the library says about itself.
#pragma once

#include <cstdint>

#if defined(_WIN32)
#define SF_API extern "C" __declspec(dllexport)
#else
#define SF_API extern "C" __attribute__((visibility("default")))
#endif

enum { SF_OK = 0, SF_OUT_OF_MEMORY = 1, SF_BAD_ARGUMENT = 2 };

// The best instruction set that this processor runs: 0 portable, 1 AVX2, 2 AVX-512.
SF_API int sf_best_isa();

// The text of this thread's last error.
SF_API const char* sf_last_error();
