/// The marks with which a visitor says how a tensor is spread over the ranks of a mesh.
#pragma once

#include <cstdint>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/model/partition.hpp"
#include "ddp/world/mesh.hpp"

namespace ddp {

class Mark;

namespace detail {

constexpr Mark make_mark(const Partition& partition);
constexpr const Partition& partition_of(const Mark& mark);

}  // namespace detail

/// Follows a tensor in a call of `visit`. It is `Split::along`, `partial_gradient` or `tied`.
class Mark {
 private:
  friend constexpr Mark detail::make_mark(const detail::Partition& partition);
  friend constexpr const detail::Partition& detail::partition_of(const Mark& mark);

  constexpr explicit Mark(const detail::Partition& partition) : partition_{partition} {}

  detail::Partition partition_;
};

constexpr Mark detail::make_mark(const Partition& partition) { return Mark{partition}; }
constexpr const detail::Partition& detail::partition_of(const Mark& mark) {
  return mark.partition_;
}

/// Marks a tensor that each rank of a tensor group has whole, but uses for only its part of the
/// work. The trainer sums its gradient over the group.
inline constexpr Mark partial_gradient = detail::make_mark({.is_partial = true});

/// Marks a tensor that several stages of a pipeline visit under one name, such as an embedding that
/// is the output layer too. The trainer sums the stages' gradients, and keeps their values equal.
inline constexpr Mark tied = detail::make_mark({.is_tied = true});

/// Divides one dimension of a model among the ranks of a tensor group.
class Split {
 public:
  /// Deals `count` units of `width` indices each, such as attention heads. If they do not divide
  /// evenly, the first ranks get one more. Throws if there are more ranks than units.
  DDP_DECL Split(const Mesh& mesh, Count count, Count width = 1);

  /// Returns the number of indices that this rank has.
  [[nodiscard]] std::int64_t size() const { return partition_.extent(); }
  /// Returns the first index that this rank has.
  [[nodiscard]] std::int64_t offset() const {
    return partition_.range_in(partition_.blocks.front()).start;
  }
  /// Returns the number of indices of all ranks together.
  [[nodiscard]] std::int64_t whole_size() const { return partition_.whole_extent(); }

  /// Marks a tensor that has only this rank's indices in one dimension, counted from 0.
  [[nodiscard]] DDP_DECL Mark along(Count dimension) const;

  /// Returns a dimension of two blocks, as in a fused matrix. A rank has its part of the first, and
  /// then its part of the second. A sum has at most 8 blocks.
  [[nodiscard]] DDP_DECL Split operator+(const Split& next) const;

  friend bool operator==(const Split&, const Split&) = default;

 private:
  detail::Partition partition_;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/model/impl/split.ipp"
#endif
