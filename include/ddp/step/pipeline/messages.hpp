#pragma once

#include <cstdint>

#include "ddp/transport/mailbox.hpp"

namespace ddp::detail {

/// What the ranks of a pipeline send each other.
enum class Traffic : std::uint8_t {
  /// These two are for a pass, and are numbered by its stage and its micro-batch.
  activations,
  gradients,
  /// These are numbered by a pass and a tensor. See `TiedTensors::pass_on`.
  tied_terms,
  /// These are numbered by the tensor that they come from.
  tied_tensors,
};

inline Envelope::Tag tag_of(Traffic traffic, std::int64_t first, std::int64_t second = 0,
                            std::int64_t third = 0) {
  return {static_cast<std::int64_t>(traffic), first, second, third};
}

}  // namespace ddp::detail
