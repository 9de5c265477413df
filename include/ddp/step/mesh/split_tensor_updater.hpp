#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/step/store/segment_table.hpp"

namespace ddp::detail {

/// Shows split tensors whole to a `TensorOptimizer`. The ranks of a tensor group take one tensor
/// each, assemble its arrays from everyone's parts, update it, and send the parts back.
class SplitTensorUpdater {
 public:
  /// The arrays of a tensor are its gradient, its values, and then its optimizer's states.
  static constexpr std::size_t first_state = 2;

  /// Returns this rank's part of one array of the tensor with that position in the list.
  using PartOf = FunctionRef<Array(std::size_t position, std::size_t array)>;
  using Update = FunctionRef<void(std::size_t position, FunctionRef<Array(std::size_t)> whole)>;

  struct Item {
    const TensorInfo* tensor;
    std::size_t arrays;
  };

  /// Collective. It makes room for any of `items`, which must be alike on the group.
  SplitTensorUpdater(const StepContext& context, std::span<const Item> items)
      : context_{context}, wide_{context.layout->formats().front().wide} {
    std::int64_t part = 0;
    std::size_t arrays = 0;
    for (const Item& item : items) {
      part = std::max(part, pitch_of(*item.tensor));
      arrays = std::max(arrays, item.arrays);
    }
    room_ = part * context.tensor_ranks();
    parts_ = context.queue->tensor_communicator().allocate(wide_.size_of(room_));
    wholes_ = context.backend->space().allocate(wide_.size_of(room_) * arrays);
    for (const Item& item : items) {
      const auto [place, is_new] = tables_.try_emplace(form_of(*item.tensor));
      if (is_new) list_copies(*item.tensor, place->second);
      tables_of_[item.tensor] = &place->second;
    }
  }

  /// Collective. It takes at most one item for each rank of the group.
  void update(std::span<const Item> items, PartOf part_of, Update update_whole) const {
    const auto own = static_cast<std::size_t>(context_.tensor_rank());
    // The copies go to and from the room of array 0, so that is the last in and the first out.
    for (std::size_t i = 0; i < items.size(); ++i) {
      const TensorInfo& tensor = *items[i].tensor;
      for (std::size_t array = items[i].arrays; array-- > 0;) {
        transfer(*context_.backend, part_of(i, array), own_part(tensor));
        context_.run_on_tensor_group(Collective::Kind::from_owners, all_parts(tensor));
        if (i != own) continue;
        copy(tables_of_.at(&tensor)->assembling);
        if (array > 0) transfer(*context_.backend, whole(tensor, 0), whole(tensor, array));
      }
    }
    if (own < items.size())
      update_whole(own, [&](std::size_t array) { return whole(*items[own].tensor, array); });
    for (std::size_t i = 0; i < items.size(); ++i) {
      const TensorInfo& tensor = *items[i].tensor;
      for (std::size_t array = 1; array < items[i].arrays; ++array) {
        if (i == own) {
          transfer(*context_.backend, whole(tensor, array), whole(tensor, 0));
          copy(tables_of_.at(&tensor)->dividing);
        }
        context_.run_on_tensor_group(Collective::Kind::broadcast, all_parts(tensor),
                                     static_cast<int>(i));
        transfer(*context_.backend, own_part(tensor), part_of(i, array));
      }
    }
  }

  void add_to(MemoryReport& report) const {
    report.in_flight += std::ssize(parts_.as<std::byte>()) + std::ssize(wholes_.as<std::byte>());
  }

 private:
  struct Tables {
    SegmentTable assembling;
    SegmentTable dividing;
  };

  static std::int64_t pitch_of(const TensorInfo& tensor) {
    return round_up(tensor.largest_part(), granule);
  }

  /// Tensors of one form share their tables, which can have a row for each row of a matrix.
  static std::string form_of(const TensorInfo& tensor) {
    return concat(text_of(tensor.shape.extents()), static_cast<int>(tensor.order),
                  tensor.partition.describe());
  }

  [[nodiscard]] Array part_at(const TensorInfo& tensor, int rank, std::int64_t size) const {
    return Array{parts_.as<std::byte>().data(), room_, wide_}.part(rank * pitch_of(tensor), size);
  }

  [[nodiscard]] Array own_part(const TensorInfo& tensor) const {
    return part_at(tensor, context_.tensor_rank(), tensor.shape.size());
  }

  [[nodiscard]] std::span<std::byte> all_parts(const TensorInfo& tensor) const {
    return part_at(tensor, 0, pitch_of(tensor) * context_.tensor_ranks()).bytes();
  }

  [[nodiscard]] Array whole(const TensorInfo& tensor, std::size_t array) const {
    return {wholes_.as<std::byte>().data() + wide_.size_of(room_) * array,
            tensor.whole_shape().size(), wide_};
  }

  void copy(const SegmentTable& table) const {
    context_.backend->move(table.all(), wide_, wide_, Store::assign);
  }

  void list_copies(const TensorInfo& tensor, Tables& tables) const {
    const Array all = whole(tensor, 0);
    for (int rank = 0; rank < context_.tensor_ranks(); ++rank) {
      const Partition partition = tensor.partition.on_rank(rank);
      const Array part = part_at(tensor, rank, partition.part_shape(tensor.shape).size());
      partition.for_each_run(tensor.shape, tensor.order, {0, part.size},
                             [&](std::int64_t own, std::int64_t in_whole, std::int64_t count) {
                               std::byte* inside = part.part(own, count).data;
                               std::byte* outside = all.part(in_whole, count).data;
                               tables.assembling.add({outside, inside, count});
                               tables.dividing.add({inside, outside, count});
                             });
    }
    tables.assembling.upload(context_.backend->space());
    tables.dividing.upload(context_.backend->space());
  }

  StepContext context_;
  DataType wide_;
  std::int64_t room_ = 0;  // The elements of the largest tensor, with each part's padding.
  Memory parts_;
  Memory wholes_;
  std::map<std::string, Tables> tables_;
  std::map<const TensorInfo*, const Tables*> tables_of_;
};

}  // namespace ddp::detail
