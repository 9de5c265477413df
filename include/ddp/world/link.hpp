#pragma once

#include "ddp/detail/posix/file_descriptor.hpp"

namespace ddp::detail {

/// A connection to another rank.
struct Link {
  int peer = 0;
  FileDescriptor socket{};
};

}  // namespace ddp::detail
