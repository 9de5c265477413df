#pragma once

#include <cstdint>

#include <ddp/data/token_dataset.hpp>

namespace common {

using Token = std::int32_t;
using Batch = ddp::TokenBatch;

}  // namespace common
