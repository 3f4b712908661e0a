// The C interface of the kernels. Functions return 0, or an error code whose text is sf_last_error().
#pragma once

#include "attention/api.h"
#include "common/api.h"
#include "geometry/api.h"
