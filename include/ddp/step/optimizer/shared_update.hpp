#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/model/tensor_info.hpp"
#include "ddp/policy/observer/divergence.hpp"
#include "ddp/step/bucket_layout.hpp"
#include "ddp/step/trainer_setup.hpp"
#include "ddp/transport/shared_block.hpp"
#include "ddp/transport/shared_transport.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// Returns one of nearly equal parts of `size` elements. Each starts at a granule.
inline BucketLayout::Range part_of(std::int64_t size, ShardIndex which) {
  const auto start_of = [&](std::int64_t index) {
    return std::min(size, round_up(size * index / which.shards, granule));
  };
  return {start_of(which.index), start_of(which.index + 1) - start_of(which.index)};
}

/// Lets the ranks of a machine make one update between them. Their values lie in shared memory, and
/// each rank's kernel writes its results to all copies.
///
/// Under `Replicated`, it also says which part of each tensor a rank updates, and so keeps the
/// optimizer's state for. The parts do not depend on the buckets. Under `Zero1` and `Zero2` the
/// parts are the shards, which then need no gather.
class SharedUpdate {
 public:
  /// Collective. Returns null if the ranks cannot share it, or the model is too small to gain.
  ///
  /// An elastic job has none, since the survivors of a rank that dies during it could not finish
  /// its part, and a rank that was dropped could still write to their values.
  static std::unique_ptr<SharedUpdate> make(const Placement& placement, const TrainerSetup& setup,
                                            std::span<const TensorInfo> tensors, const Call& call) {
    World& group = placement.data_group();
    if (!setup.uses_shared_memory || setup.stage.shards_values || group.size() == 1 ||
        supervisor_of(*placement.all_ranks).elastic() != nullptr)
      return nullptr;
    auto made = std::make_unique<SharedUpdate>(group, setup.optimizers, tensors);
    bool is_useful = made->machine_.size() > 1 && made->count_covered() >= least_elements;
    if (setup.stage.shards_state) {
      const auto is_left = [&](const TensorInfo& any) {
        return any.is_trained && any.is_held && !made->covers(any);
      };
      is_useful = is_useful && made->machines_ == 1 &&
                  std::none_of(tensors.begin(), tensors.end(), is_left);
    } else {
      // The ranks of a tensor group must describe their state to a checkpoint in the same way.
      is_useful = control_plane_of(*placement.all_ranks).any(call, is_useful ? 1 : 0) != 0;
    }
    return is_useful ? std::move(made) : nullptr;
  }

  SharedUpdate(World& group, std::span<const OptimizerKernels> optimizers,
               std::span<const TensorInfo> tensors)
      : group_{&group}, optimizers_{optimizers}, tensors_{tensors}, owners_(tensors.size()) {
    const Topology& topology = supervisor_of(group).topology();
    machines_ = topology.ranks_by_machine().size();
    own_machine_ = static_cast<std::size_t>(topology.machine_of(group.rank()));
    machine_ = topology.machine_around(group.rank());

    // Small tensors stay whole, and neighbours get the same owner, so that a rank's memory is
    // contiguous.
    std::int64_t total = 1;
    for (const TensorInfo& tensor : tensors) total += is_small(tensor) ? tensor.shape.size() : 0;
    for (std::int64_t before = 0, *owner = owners_.data(); const TensorInfo& tensor : tensors) {
      *owner++ = is_small(tensor) ? before * machine_.size() / total : no_owner;
      before += is_small(tensor) ? tensor.shape.size() : 0;
    }
  }

  /// Returns false for storage that the model owns, which peers cannot reach, and for a tensor
  /// that its optimizer needs whole. Each rank updates those by itself.
  [[nodiscard]] bool covers(const TensorInfo& tensor) const {
    return tensor.is_trained && tensor.is_held && tensor.is_value_movable() &&
           !optimizers_[tensor.group].sees_whole_tensors;
  }

  /// Returns the elements of a covered tensor that this rank updates under `Replicated`.
  [[nodiscard]] BucketLayout::Range own_part(std::size_t tensor) const {
    return part(tensor, machine_.own);
  }

  /// Returns whether this machine's turn it is to save a tensor's state, which all machines have.
  [[nodiscard]] bool saves(std::size_t tensor) const { return tensor % machines_ == own_machine_; }

  /// Collective. Returns the memory for this rank's values, in the place of any earlier.
  Memory allocate(std::size_t bytes) {
    if (!rounds_) rounds_.emplace(*group_, machine_);
    const SharedBlock block = share_memory(*group_, machine_, bytes);
    distances_.clear();
    for (int index = 0; index < machine_.size(); ++index) {
      if (index != machine_.own) distances_.push_back(block.part(index) - block.part(machine_.own));
    }
    return block.take_part(machine_.own, bytes);
  }

  [[nodiscard]] PeerCopies peers() { return {distances_.data(), distances_.size(), &differing_}; }

  /// Returns once all ranks of the machine are here. It must follow a call on which the ranks have
  /// agreed.
  void wait_for_peers() {
    const ScopedTimer timer{Activity::waiting};
    rounds_.value().exchange();  // NOLINT(*-unchecked-optional-access)
  }

  /// Collective, after the kernels of the step that follows `steps` updates.
  void finish(std::int64_t steps) {
    if (differing_ >= 0) {
      supervisor_of(*group_).fail(
          concat("the ranks have diverged by step ", steps, ", in ",
                 Quoted{tensors_[static_cast<std::size_t>(differing_)].name}, divergence_advice));
    }
    wait_for_peers();
  }

  /// Collective, outside a step. Fetches the parts of the values that the peers have written.
  void gather_parts() {
    wait_for_peers();
    for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      const TensorInfo& info = tensors_[tensor];
      for (int index = 0; covers(info) && index < std::ssize(distances_); ++index) {
        const auto [start, size] = part(tensor, index < machine_.own ? index : index + 1);
        std::byte* const own = info.value.data() + info.type.size_of(start);
        copy_bytes({own + distances_[static_cast<std::size_t>(index)], info.type.size_of(size)},
                   own);
      }
    }
    wait_for_peers();
  }

 private:
  /// A smaller update takes less time than the two more messages that sharing it needs.
  static constexpr std::int64_t least_elements = std::int64_t{1} << 17U;
  static constexpr std::int64_t least_part = std::int64_t{1} << 14U;
  static constexpr std::int64_t no_owner = -1;

  [[nodiscard]] bool is_small(const TensorInfo& tensor) const {
    return covers(tensor) && tensor.shape.size() < least_part * machine_.size();
  }

  [[nodiscard]] std::int64_t count_covered() const {
    std::int64_t elements = 0;
    for (const TensorInfo& tensor : tensors_) elements += covers(tensor) ? tensor.shape.size() : 0;
    return elements;
  }

  [[nodiscard]] BucketLayout::Range part(std::size_t tensor, int index) const {
    const std::int64_t size = tensors_[tensor].shape.size();
    if (owners_[tensor] == no_owner) return part_of(size, {index, machine_.size()});
    return {0, owners_[tensor] == index ? size : 0};
  }

  World* group_;
  std::span<const OptimizerKernels> optimizers_;
  std::span<const TensorInfo> tensors_;
  std::vector<std::int64_t> owners_;  // By tensor. Each is an index into `machine_`.
  std::size_t machines_ = 1;
  std::size_t own_machine_ = 0;
  Group machine_;
  std::optional<StagingBuffers> rounds_;
  std::vector<std::ptrdiff_t> distances_;
  std::int64_t differing_ = -1;
};

}  // namespace ddp::detail
