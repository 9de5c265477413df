#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/model/partition.hpp"
#include "ddp/model/shape.hpp"

namespace ddp::detail {

/// The three parts of the state. A checkpoint has one file for each.
enum class Section : std::uint8_t { model, optimizer, extras };

/// How a tensor is distributed over the ranks.
enum class Distribution : std::uint8_t {
  replicated,     ///< The trainer keeps it equal on all ranks.
  assumed_equal,  ///< The program must keep it equal on all ranks, and a save checks that.
  from_rank_0,    ///< All ranks have it, and rank 0's copy is saved.
  sharded,        ///< Each rank has a slice, and the slices make up the tensor.
  by_machine,     ///< The slices of each machine's ranks make up the tensor, and never change.
  per_rank,       ///< Each rank has its own tensor, which is saved under a name of its own.
};

/// Consecutive elements of a tensor, in its storage order.
struct TensorSlice {
  std::byte* data = nullptr;
  std::int64_t start = 0;
  std::int64_t size = 0;
  MemorySpace space{};
  /// If it is set, it owns the elements, and a snapshot may keep it in place of a copy.
  const Memory* owner = nullptr;
};

/// One tensor of a `StateDict`, as one rank has it. Its memory may be valid only during the visit.
struct Entry {
  Section section = Section::extras;
  std::string name{};
  DataType type{};
  Shape shape{};
  Order order = Order::row_major;
  Distribution distribution = Distribution::assumed_equal;
  TensorSlice slice{};
  /// The other names of a tied tensor.
  std::span<const std::string> aliases{};
  /// A load calls it to give a vector the length that was saved. It returns the new address.
  std::optional<FunctionRef<std::byte*(std::size_t length)>> resize{};
  /// Whether a load reads it even while validating. It is a temporary that steers the visit.
  bool is_read_early = false;
  /// Whether a load leaves it alone if it was not saved.
  bool is_optional = false;
  /// Whether it is a sampler's position. A regrouping takes that back without a warning, since the
  /// sampler then produces the same batch again.
  bool is_cursor = false;
  /// If the tensor is split, `shape` and `slice` describe this rank's part, and `distribution` the
  /// ranks that have the same part.
  Partition partition{};
  /// The size of its trainer's tensor group, whose ranks all have the slice unless it is split.
  int tensor_ranks = 1;
  /// The slice is empty on the other ranks of a pipeline, and `distribution` does not count them.
  Holder holder{};
  /// Whether an earlier entry has the same name and values. A file has them once.
  bool is_copy = false;
  /// Whether another machine writes the elements of this slice, which is `by_machine`.
  bool is_saved_elsewhere = false;

  [[nodiscard]] Shape whole_shape() const { return partition.whole_shape(shape); }
};

}  // namespace ddp::detail
