/// The one order in which every device adds the squares of a gradient, so that all get one norm.
///
/// Offsets are cut into tiles. In a tile, the square at offset i goes to column i mod `columns`.
/// Then the upper half of the columns is added to the lower, until one is left. The tiles' sums
/// are added in the same way, as one long tile of `double`s.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ddp::detail {

inline constexpr std::int64_t norm_tile = 8192;

/// This is the number of elements that a warp of 32 threads reads at once, at 16 bytes a thread.
template <class T>
inline constexpr std::size_t norm_columns = std::size_t{32} * 16 / sizeof(T);

}  // namespace ddp::detail
