/// All that the trainer's tests know of the device that they run on.
#pragma once

#if defined(DDP_TEST_ON_CUDA)
#include "tests/cuda/platform.hpp"
#else
#include "tests/support/host_platform.hpp"
#endif
