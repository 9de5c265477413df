#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/model/shape.hpp"

namespace ddp::detail {

/// Names the one rank of a pipeline that has a tensor.
struct Holder {
  int rank = 0;
  int ranks = 1;
};

/// Says how a tensor is divided among the ranks of a tensor group. By default, it is not.
///
/// The split dimension is a row of blocks, and each block a row of units of one width. Each rank
/// has consecutive units of every block. The first ranks have one more if they do not divide
/// evenly.
struct Partition {
  struct Block {
    std::int64_t units = 0;
    std::int64_t width = 0;

    friend bool operator==(const Block&, const Block&) = default;
  };

  /// Consecutive indices of the split dimension.
  struct Range {
    std::int64_t start = 0;
    std::int64_t size = 0;
  };

  /// Is given `count` elements that are adjacent in a part from `own` on, and in the whole tensor
  /// from `whole` on.
  using UseRun = FunctionRef<void(std::int64_t own, std::int64_t whole, std::int64_t count)>;

  static constexpr std::size_t max_blocks = 8;
  static constexpr std::int64_t no_dimension = -1;

  /// Those that are not in use come last, and have no units.
  std::array<Block, max_blocks> blocks{};
  std::int64_t dimension = no_dimension;
  int rank = 0;
  int ranks = 1;
  /// Whether each rank has the whole tensor, but only a term of its gradient.
  bool is_partial = false;
  /// Whether it is one tensor with all that have its name on other stages.
  bool is_tied = false;

  [[nodiscard]] bool is_split() const { return ranks > 1; }

  /// Returns the same partition as another rank has it. Rank 0 has the largest part.
  [[nodiscard]] Partition on_rank(int other) const {
    Partition theirs = *this;
    theirs.rank = other;
    return theirs;
  }

  /// Returns what this mark and `other` say together. Throws if they contradict each other.
  [[nodiscard]] DDP_DECL Partition combined_with(Partition other) const;

  /// Returns this rank's indices within one block.
  [[nodiscard]] DDP_DECL Range range_in(const Block& block) const;

  /// These return the extent of the split dimension: this rank's, and that of the whole tensor.
  [[nodiscard]] DDP_DECL std::int64_t extent() const;
  [[nodiscard]] DDP_DECL std::int64_t whole_extent() const;

  /// These take the shape of the whole tensor, or of any rank's part.
  [[nodiscard]] DDP_DECL Shape part_shape(const Shape& shape) const;
  [[nodiscard]] DDP_DECL Shape whole_shape(const Shape& shape) const;

  /// Finds the place in the whole tensor of the `elements` of this rank's part. Both tensors are
  /// stored in `order`.
  DDP_DECL void for_each_run(const Shape& shape, Order order, Range elements, UseRun use) const;

  /// Returns a text that is the same on all ranks of the group, and is empty by default.
  [[nodiscard]] DDP_DECL std::string describe() const;

  friend bool operator==(const Partition&, const Partition&) = default;
};

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/model/impl/partition.ipp"
#endif
