#pragma once

#include <cstddef>
#include <span>

#include "ddp/checkpoint/format/manifest.hpp"
#include "ddp/checkpoint/format/tensor_file.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

inline void verify_header(const TensorFile& file, const Manifest::Checksums& expected) {
  if (file.header_crc() == expected.header) return;
  throw_error(Quoted{file.path()},
              " is damaged, or is from another checkpoint: its header has the wrong checksum");
}

/// `shares` has, for each tensor, the exclusive or of the shares of all its runs.
inline void verify_tensors(const TensorFile& file, const Manifest::Checksums& expected,
                           std::span<const Crc> shares) {
  for (std::size_t i = 0; const StoredTensor& tensor : file.table().tensors()) {
    const auto crc = expected.tensors.find(tensor.name);
    if (crc != expected.tensors.end() && crc->second == crc_of_shares(shares[i++], tensor.bytes))
      continue;
    throw_error(Quoted{file.path()}, " is damaged: ", Quoted{tensor.name},
                " has the wrong checksum");
  }
}

}  // namespace ddp::detail
