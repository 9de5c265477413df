#pragma once

#include <cstdint>
#include <span>

#include "ddp/detail/numeric.hpp"

namespace ddp::detail {

/// Each tensor's place in an arena starts at, and is padded to, a multiple of this many elements.
/// So kernels move whole aligned vectors there. The padding of the gradients is zero.
inline constexpr std::int64_t granule = 16;

/// One tensor, as kernels see it.
template <class T>
struct Segment {
  T* value = nullptr;
  /// The gradient, if the model owns it. Null if it lives in the arena.
  T* model_grad = nullptr;
  /// Where the tensor's gradient and optimizer state start in their arrays.
  std::int64_t offset = 0;
  std::int64_t size = 0;
  /// Which set of the optimizer's coefficients applies.
  std::int64_t group = 0;

  [[nodiscard]] constexpr std::int64_t padded_size() const { return round_up(size, granule); }
};

/// A run of segments with ascending offsets, and the array that those offsets refer to. All of it
/// is in the device's memory.
template <class T>
struct ArenaView {
  std::span<const Segment<T>> segments;
  T* gradients = nullptr;
};

}  // namespace ddp::detail
