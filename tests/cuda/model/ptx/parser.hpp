#pragma once

#include <string>
#include <string_view>

#include "tests/cuda/model/ptx/kernel.hpp"

namespace cuda_model::ptx {

/// Finds an entry in a module's text. Whatever the model does not know is a fault.
Kernel parse(std::string_view module, const std::string& name);

}  // namespace cuda_model::ptx
