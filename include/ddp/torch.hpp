/// Makes a libtorch module a model.
#pragma once

#include "ddp/torch/torch_model.hpp"  // IWYU pragma: export
