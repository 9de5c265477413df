#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ddp/detail/crc32c.hpp"
#include "ddp/device/memory_space.hpp"
#include "ddp/model/layout.hpp"
#include "ddp/policy/observer/finished_step.hpp"

namespace ddp::detail {

inline Crc checksum_of(std::span<const std::byte> bytes, const MemorySpace& space) {
  constexpr std::size_t piece_bytes = std::size_t{16} << 20U;
  const std::int64_t size = std::ssize(bytes);
  if (space.gpu() == MemorySpace::host) return crc_of_shares(crc_remainder(bytes), size);
  Crc shares = 0;
  for (std::vector<std::byte> piece; !bytes.empty();) {
    piece.resize(std::min(piece_bytes, bytes.size()));
    MemorySpace{}.copy(bytes.first(piece.size()), piece.data(), space);
    bytes = bytes.subspan(piece.size());
    shares ^= crc_share(piece, std::ssize(bytes));
  }
  return crc_of_shares(shares, size);
}

/// Requires that the values exist.
inline std::vector<TensorChecksum> checksums_of(const Layout& layout, const MemorySpace& space) {
  layout.require_unmoved();
  std::vector<TensorChecksum> checksums;
  for (const Descriptor& tensor : layout.tensors()) {
    if (tensor.is_trained) checksums.push_back({tensor.name, checksum_of(tensor.value, space)});
  }
  return checksums;
}

}  // namespace ddp::detail
