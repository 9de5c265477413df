#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/model/partition.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/tensor.hpp"

namespace ddp::detail {

/// A distinct tensor of a model. One that another rank of the pipeline holds has no elements here.
struct TensorInfo : Tensor {
  std::string name;  // It is the name of its first visit.
  std::vector<std::string> aliases{};
  Partition partition{};  // It takes the place of `mark`.
  std::size_t group = 0;  // The index of its optimizer.
  std::size_t visits = 1;
  Holder holder{};
  bool is_held = true;
  /// The shape that it has on its holder.
  Shape held_shape = shape;
  /// Tensors that are marked `tied` and have one name are copies of the first, their original. A
  /// tensor without copies is its own original.
  std::size_t original = 0;
  bool is_copy = false;
  /// It is set for an original and for its copies.
  bool has_copies = false;

  /// Returns whether its gradient may be written for another visit, after one has announced it.
  [[nodiscard]] bool is_tied() const { return visits > 1 || partition.is_tied; }
  [[nodiscard]] Shape whole_shape() const { return partition.whole_shape(held_shape); }

  /// Returns the most elements that a rank of the tensor group has. The ranks plan with this size,
  /// so that their plans are alike.
  [[nodiscard]] std::int64_t largest_part() const {
    return is_held ? partition.on_rank(0).part_shape(shape).size() : 0;
  }

  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> all{name};
    all.insert(all.end(), aliases.begin(), aliases.end());
    return all;
  }
};

/// Throws unless two tensors that have one name can be one parameter.
inline void require_copy(const TensorInfo& first, const TensorInfo& second,
                         const std::string& name) {
  const std::string subject = concat(
      "'", name, "' is visited ",
      first.holder.rank == second.holder.rank
          ? "twice"
          : concat("on ranks ", first.holder.rank, " and ", second.holder.rank, " of a pipeline"));
  if (!first.partition.is_tied || !second.partition.is_tied) {
    throw_error(subject,
                "; visit only what the rank holds, under its name in the whole model, or mark both "
                "visits with ddp::tied if they are one parameter");
  }
  if (first.type != second.type || first.held_shape != second.held_shape) {
    throw_error(subject, ", as ", first.type, " ", text_of(first.held_shape.extents()), " and as ",
                second.type, " ", text_of(second.held_shape.extents()));
  }
  if (first.order != second.order || first.options != second.options ||
      first.partition != second.partition || first.is_trained != second.is_trained)
    throw_error(subject, ", so both need the same storage order, options and marks");
}

/// Makes each tensor that shares a name with an earlier one a copy of that. All then have the names
/// of all. Throws if they are not marked `tied`, or differ.
inline void link_copies(std::span<TensorInfo> tensors) {
  std::unordered_map<std::string, std::size_t> originals;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    TensorInfo& tensor = tensors[index];
    tensor.original = index;
    const std::vector<std::string> names = tensor.names();
    for (const std::string& name : names) {
      const auto known = originals.find(name);
      if (known == originals.end()) continue;
      if (tensor.original != index && tensor.original != known->second)
        throw_error("'", tensor.name, "' and '", name, "' are one tensor, but also two others");
      require_copy(tensors[known->second], tensor, name);
      tensor.original = known->second;
    }
    tensor.is_copy = tensor.has_copies = tensor.original != index;
    TensorInfo& original = tensors[tensor.original];
    original.has_copies = tensor.is_copy;
    for (const std::string& name : names) {
      if (originals.emplace(name, tensor.original).second && tensor.is_copy)
        original.aliases.push_back(name);
    }
  }
  for (TensorInfo& tensor : tensors) {
    if (!tensor.is_copy) continue;
    tensor.name = tensors[tensor.original].name;
    tensor.aliases = tensors[tensor.original].aliases;
  }
}

}  // namespace ddp::detail
