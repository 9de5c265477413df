#pragma once

#include <dlfcn.h>

#include "ddp/model/framework_hook.hpp"

namespace ddp::detail {

DDP_DECL void* find_symbol(const char* name) { return ::dlsym(RTLD_DEFAULT, name); }

}  // namespace ddp::detail
