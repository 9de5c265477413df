#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <nccl.h>

namespace cuda_model {

/// What every rank must give alike to one of NCCL's collectives. Only sums are modelled. Those of
/// 16-bit numbers are rounded at each addition, as NCCL's are.
struct Signature {
  enum class Kind : std::uint8_t {
    all_reduce,
    reduce,
    reduce_scatter,
    all_gather,
    broadcast,
    send,
    receive
  };

  Kind kind = Kind::all_reduce;
  /// As in the call: for each rank, in a reduce-scatter and an all-gather.
  std::size_t count = 0;
  ncclDataType_t type = ncclUint8;
  /// Or the peer, of a send or a receive.
  int root = 0;

  friend bool operator==(const Signature&, const Signature&) = default;
};

/// One rank's part in a collective.
struct Collective {
  Signature signature;
  const void* send = nullptr;
  void* receive = nullptr;
  int rank = 0;
  int ranks = 1;

  [[nodiscard]] std::size_t input_bytes() const;
  [[nodiscard]] std::size_t output_bytes() const;

  /// Faults if the arrays overlap, other than as NCCL's in-place forms do.
  void check_overlap() const;

  /// Computes this rank's output from every rank's input. Sums start at rank `first`.
  void combine(std::span<const std::byte* const> inputs, std::size_t first,
               std::byte* output) const;
};

}  // namespace cuda_model
