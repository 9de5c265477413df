#pragma once

#include "ddp/count.hpp"

namespace ddp {

/// What a closure returns. A sum and a count, unlike a mean, add up over unequal batches.
struct Loss {
  /// The sum of the samples' losses.
  double sum = 0;
  /// How many samples or tokens that covers, or their total weight.
  FractionalCount count = 0;
};

}  // namespace ddp
