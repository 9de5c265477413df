#pragma once

#include <concepts>
#include <cstdint>
#include <span>

#include "ddp/device/cpu/move.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/error.hpp"
#include "ddp/half.hpp"

namespace ddp {

/// Converts an array on the host between `float` and a 16-bit type, with SIMD. The result is the
/// same as from converting each element alone. Throws if the sizes differ.
template <std::ranges::contiguous_range From, std::ranges::contiguous_range To>
  requires std::same_as<detail::Wide<std::ranges::range_value_t<From>>, float> &&
           std::same_as<detail::Wide<std::ranges::range_value_t<To>>, float>
void convert(const From& from, To&& to) {  // NOLINT(cppcoreguidelines-missing-std-forward)
  const std::int64_t size = std::ranges::ssize(from);
  if (size != std::ranges::ssize(to)) {
    detail::throw_error("cannot convert ", size, " elements into ", std::ranges::size(to));
  }
  detail::move_sources<detail::CounterpartOf<std::ranges::range_value_t<To>>,
                       detail::CounterpartOf<std::ranges::range_value_t<From>>>(
      detail::Segments::of(std::ranges::data(to), std::ranges::data(from), size));
}

}  // namespace ddp
