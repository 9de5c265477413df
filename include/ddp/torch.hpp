/// Makes a libtorch module a model.
#pragma once

#include <torch/version.h>

#if TORCH_VERSION_MAJOR < 2 || (TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 7)
#error "ddp: <ddp/torch.hpp> needs libtorch 2.7 or newer."
#else
#include "ddp/torch/torch_model.hpp"  // IWYU pragma: export
#endif
