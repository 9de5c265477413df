#pragma once

#include "ddp/device/context.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// A CUDA stream, which the caller keeps alive: `Stream{s}`, or `Stream{}` for the default one. As
/// a policy, it names the stream on which the closure computes.
struct Stream {
  using Role = role::Stream;

  CUstream_st* handle = nullptr;
};

}  // namespace ddp
