#pragma once

#include <cstddef>
#include <cstdint>

#include "ddp/error.hpp"
#include "ddp/model/partition.hpp"
#include "ddp/model/split.hpp"

namespace ddp {

DDP_DECL Split::Split(const Mesh& mesh, Count count, Count width)
    : partition_{.blocks = {{{count, width}}},
                 .rank = mesh.tensor().rank(),
                 .ranks = mesh.tensor().size()} {
  constexpr std::int64_t largest = std::int64_t{1} << 48U;
  detail::require_at_least(1, count, "a ddp::Split", "count");
  detail::require_at_least(1, width, "a ddp::Split", "width");
  if (count > largest / width)
    detail::throw_error("a ddp::Split has at most 2^48 indices, not ", count, " x ", width);
  detail::splits_of(mesh).add({count, width});
  if (count >= partition_.ranks) return;
  detail::throw_error(
      "a ddp::Split cannot deal ", count,
      width > 1 ? detail::concat(" heads or other units of width ", width) : " indices", " to ",
      partition_.ranks, " ranks; the mesh's .tensor must be at most ", count);
}

DDP_DECL Mark Split::along(Count dimension) const {
  detail::require_at_least(0, dimension, "Split::along", "dimension");
  detail::Partition marked = partition_;
  marked.dimension = dimension;
  return detail::make_mark(marked);
}

DDP_DECL Split Split::operator+(const Split& next) const {
  if (next.partition_.ranks != partition_.ranks || next.partition_.rank != partition_.rank)
    detail::throw_error("two ddp::Splits of different meshes cannot be added");
  Split sum = *this;
  auto& blocks = sum.partition_.blocks;
  std::size_t used = 0;
  for (const Split* term : {this, &next}) {
    for (const detail::Partition::Block& block : term->partition_.blocks) {
      if (block.units == 0) break;
      if (used == blocks.size())
        detail::throw_error("a sum of ddp::Splits has at most ", blocks.size(), " blocks");
      blocks[used++] = block;
    }
  }
  return sum;
}

}  // namespace ddp
