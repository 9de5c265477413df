/// The trainer's tests access their device only through this header.
#pragma once

#if defined(DDP_TEST_ON_CUDA)
#include "tests/cuda/platform.hpp"
#else
#include "tests/support/host_platform.hpp"
#endif
