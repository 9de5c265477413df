#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/fingerprint.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/policy/observer/divergence.hpp"
#include "ddp/step/checks/check_level.hpp"
#include "ddp/step/checks/checksums.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/optimizer/frozen_tensors.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/step/store/fixed_point_sum.hpp"
#include "ddp/step/store/parameter_store.hpp"
#include "ddp/step/store/segment_table.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/mesh.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// Keeps what is not split bit-identical on the ranks of a tensor group, or finds out why it is
/// not.
///
/// In each step the ranks compare fingerprints of the unmarked tensors' reduced gradients. If those
/// differ, all ranks take rank 0's, so that rounding cannot make the values drift apart. A larger
/// difference is a mistake. Each rank looks after the elements in its own shard.
class UnsplitTensors {
 public:
  /// What one rank of the group knows of a step. `compare` fills in the last three.
  struct Summary {
    Loss loss;
    /// The fingerprint that this rank has for the data axis.
    std::uint64_t replica = 0;
    std::uint64_t measures_first_gradient = 0;
    std::uint64_t gradients = 0;
    std::uint64_t non_finite = 0;
    std::uint64_t values = 0;
  };

  /// It requires a tensor group. `fixed_point` is null unless the summation is `Reproducible`.
  UnsplitTensors(const StepContext& context, ParameterStore& store, const FrozenTensors& frozen,
                 const FixedPointSum* fixed_point)
      : context_{context},
        store_{&store},
        frozen_{&frozen},
        fixed_point_{fixed_point},
        words_{space().allocate(sizeof(Words))} {}

  /// Call it before the first step, and after any tensors are frozen.
  void list_tensors() {
    gradients_ = values_ = {};
    for_each_unsplit([&](const Slot& slot) {
      const std::size_t kind = context_.buckets()[slot.bucket].kind;
      const Array value = value_of(slot);
      const Array gradient = gradient_of(slot);
      values_[kind].add({.source = value.data, .size = value.size});
      gradients_[kind].add({.source = gradient.data, .size = gradient.size});
    });
    for (SegmentTable& table : gradients_) table.upload(space());
    for (SegmentTable& table : values_) table.upload(space());
  }

  /// Collective over the mesh, before `broadcast_values`. Throws if an unmarked tensor differs
  /// within the group, and has the extent of a split that marks nothing. If all marks of a split
  /// are forgotten, the broadcast would make its parts equal, and no gradient would differ
  /// afterwards.
  void require_no_forgotten_split(std::vector<KnownSplits::Sizes> splits) const {
    for (const TensorInfo& tensor : context_.table->tensors()) {
      for (const auto& [units, width] : tensor.partition.blocks)
        std::erase(splits, KnownSplits::Sizes{units, width});
    }
    // A split is not collective, so the ranks may know of different ones.
    std::vector<std::uint8_t> suspects;
    for (const TensorInfo& tensor : context_.table->tensors()) {
      const std::span<const std::int64_t> extents = tensor.shape.extents();
      const auto is_part = [&](KnownSplits::Sizes split) {
        const std::int64_t size = split.first / group().size() * split.second;
        return size > 1 && std::find(extents.begin(), extents.end(), size) != extents.end();
      };
      const bool is_suspect =
          !tensor.partition.is_partial && std::any_of(splits.begin(), splits.end(), is_part);
      suspects.push_back(is_suspect ? 1 : 0);
    }
    suspects = group().max(suspects);
    std::vector<TensorChecksum> own;
    context_.queue->await_decision();
    for_each_unsplit([&](const Slot& slot) {
      if (suspects[slot.tensor] != 0)
        own.push_back({context_.tensor(slot).name, checksum_of(value_of(slot).bytes(), space())});
    });
    require_equal(
        own, "the tensor ",
        ", and has the extent of a ddp::Split that marks nothing; mark it with along(), or "
        "give it the same values");
  }

  /// Collective. Gives the group its rank 0's values.
  void broadcast_values() const {
    for_each_unsplit([&](const Slot& slot) {
      context_.run_on_tensor_group(Collective::Kind::broadcast, value_of(slot).bytes());
    });
    store_->sync_values();
  }

  /// Collective, once the gradients are reduced. Returns a fingerprint of the whole group's values.
  /// It is the same on all ranks of the mesh, unless `throw_mistake` has something to report or the
  /// replicas have diverged.
  std::uint64_t compare(Summary own, const CheckLevel& level) {
    take_fingerprints(own, level);
    const std::span<const std::byte> joined =
        control_plane_of(group()).join(context_.call("step"), bytes_of(own));
    const auto first = read_as<Summary>(joined);
    std::uint64_t replica = 0;
    bool do_gradients_differ = false;
    int non_finite_rank = -1;
    for (int rank = 0; rank < group().size(); ++rank) {
      const auto theirs = read_as<Summary>(joined, static_cast<std::size_t>(rank));
      replica += theirs.replica;
      do_gradients_differ = do_gradients_differ || theirs.gradients != first.gradients;
      if (theirs.non_finite != 0) non_finite_rank = rank;
    }
    if (own.measures_first_gradient != first.measures_first_gradient)
      throw_error("all ranks of a tensor group must ask for first_gradient in the same steps");

    const bool do_losses_differ = !are_alike(own.loss, first.loss);
    if (do_gradients_differ) {
      // A step that is not finite on any rank is skipped, and its numbers prove nothing.
      const bool is_finite =
          non_finite_rank < 0 && (fixed_point_ == nullptr || !fixed_point_->has_faults());
      adopt_gradients(std::max(non_finite_rank, 0), is_finite && is_measurement_due());
    }
    if (do_losses_differ) describe_losses(own.loss, first.loss);
    const bool is_wrong =
        own.values != first.values || do_losses_differ || !gradient_mistake_.empty();
    return is_wrong ? ~replica : replica;
  }

  /// Collective over the mesh. Throws on every rank if `compare` has found a mistake on any.
  void throw_mistake(std::int64_t steps) const {
    require_equal_values(steps);
    const Call call = context_.call("step");
    const char* advice =
        ". Mark a tensor that is split with ddp::Split::along, and one that each rank uses for a "
        "part of the work with ddp::partial_gradient. Otherwise the forward or the backward pass "
        "may lack a sum over the group, or the ranks' random numbers differ";
    agree_on_error(
        *context_.all_ranks, call,
        gradient_mistake_.empty()
            ? ""
            : gradient_mistake_ + (loss_mistake_.empty() ? advice : ", and " + loss_mistake_));
    agree_on_error(*context_.all_ranks, call, loss_mistake_);
  }

  /// Collective over the mesh. Throws on every rank, naming the tensor, unless the values are
  /// equal.
  void require_equal_values(std::int64_t steps) const {
    std::vector<TensorChecksum> checksums;
    for_each_unsplit([&](const Slot& slot) {
      checksums.push_back(
          {context_.tensor(slot).name, checksum_of(value_of(slot).bytes(), space())});
    });
    run_on_all_ranks(*context_.all_ranks, context_.call("step"),
                     [&] { require_equal_checksums(group(), checksums, steps); });
  }

  /// Collective over the mesh. Does the same for the buffers. They do not take rank 0's values,
  /// since they have no gradient that would reveal a forgotten mark.
  void require_equal_buffers(bool with_constants) const {
    const std::vector<TensorChecksum> own =
        checksums_of_buffers(*context_.table, *context_.backend, [&](const TensorInfo& buffer) {
          return !buffer.partition.is_split() && (with_constants || !buffer.is_constant);
        });
    if (!own.empty() || context_.pipeline_group != nullptr)
      require_equal(own, "the buffer ",
                    "; mark it with ddp::Split::along, or give it the same values");
  }

 private:
  using Words = std::array<std::uint64_t, 3>;

  [[nodiscard]] World& group() const { return *context_.tensor_group; }
  [[nodiscard]] MemorySpace space() const { return context_.backend->space(); }

  [[nodiscard]] std::string ranks() const {
    const Supervisor& supervisor = supervisor_of(group());
    return concat(supervisor.topology().describe(0), " and ", supervisor.name());
  }

  /// Collective over the mesh. Throws on every rank if a checksum is not that of the group's rank
  /// 0.
  void require_equal(std::span<const TensorChecksum> own, const char* kind,
                     const char* advice) const {
    std::vector<std::uint32_t> checksums;
    checksums.reserve(own.size());
    for (const TensorChecksum& tensor : own) checksums.push_back(tensor.crc32c);
    const std::vector<std::uint32_t> first = group().broadcast(checksums);
    const auto index = static_cast<std::size_t>(
        std::mismatch(first.begin(), first.end(), checksums.begin()).first - first.begin());
    agree_on_error(*context_.all_ranks, context_.call("step"),
                   index == own.size() ? ""
                                       : concat(kind, Quoted{own[index].name}, " differs between ",
                                                ranks(), advice));
  }

  void for_each_unsplit(FunctionRef<void(const Slot&)> use) const {
    for (const Bucket& bucket : context_.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (!context_.tensor(slot).partition.is_split() && context_.layout->owned_of(slot).size > 0)
          use(slot);
      }
    }
  }

  [[nodiscard]] Array value_of(const Slot& slot) const {
    const auto [start, size] = context_.layout->owned_of(slot);
    return {static_cast<std::byte*>(store_->value_at(slot, start)), size,
            context_.tensor(slot).type};
  }

  /// Returns nothing for a gradient that need not be equal.
  [[nodiscard]] Array gradient_of(const Slot& slot) const {
    if (context_.tensor(slot).partition.is_partial || frozen_->is_frozen(slot.tensor)) return {};
    return store_->gradients().reduced(slot);
  }

  void take_fingerprints(Summary& own, const CheckLevel& level) const {
    Backend& backend = *context_.backend;
    const std::span<std::uint64_t> words = words_.as<std::uint64_t>();
    const DataType wide = context_.layout->formats().front().wide;
    clear(backend, {words_.as<std::byte>().data(), std::int64_t{sizeof(Words)} / wide.bytes, wide});
    for (std::size_t kind = 0; const Format& format : context_.layout->formats()) {
      const bool is_float = !format.is_fixed_point();
      backend.fingerprint({.segments = gradients_[kind].all(),
                           .sum = words.data(),
                           .non_finite = is_float ? &words[1] : nullptr,
                           .exponent = is_float ? exponent_bits(format.wire) : 0},
                          format.wire.bytes);
      backend.fingerprint({.segments = values_[kind++].all(),
                           .sampling = level.sampling_of(*context_.layout),
                           .sum = &words[2]},
                          format.value.bytes);
    }
    context_.queue->await_decision();
    Words taken{};
    MemorySpace{}.copy(words_.as<std::byte>(), taken.data(), space());
    own.gradients = taken[0];
    own.non_finite = taken[1];
    own.values = taken[2];
  }

  /// A loss may be near 0 because its terms cancel, so it is judged by its count too.
  [[nodiscard]] bool are_alike(const Loss& a, const Loss& b) const {
    const double size = std::max({std::abs(a.sum), std::abs(b.sum), a.count / 10});
    return std::abs(a.count - b.count) <= 1e-9 * a.count &&
           (!is_finite(a.sum + b.sum) ||
            std::abs(a.sum - b.sum) <= std::max(tolerance() / 100, 1e-5) * size);
  }

  void describe_losses(const Loss& own, const Loss& first) {
    loss_mistake_ = concat(
        "the losses of ", ranks(), " differ (", first.sum, " over ", double{first.count},
        ", against ", own.sum, " over ", double{own.count},
        "). The ranks of a tensor group need the same samples and the same random numbers, and "
        "must sum the output of each split layer");
  }

  /// A difference is measured on the host. Kernels that round differently in every step would make
  /// that slow, so it is done less often once the first ones have been harmless.
  bool is_measurement_due() {
    ++differences_;
    return differences_ <= 16 || differences_ % 64 == 0;
  }

  /// Collective. Overwrites the gradients with those of `root`.
  void adopt_gradients(int root, bool measures) {
    struct Change {
      std::size_t tensor;
      double squares = 0;  // These are of the larger of the two gradients.
      double squared_change = 0;
    };
    constexpr std::int64_t most_at_once = std::int64_t{1} << 20U;
    std::vector<Change> changes;
    double all_squares = 0;
    for_each_unsplit([&](const Slot& slot) {
      Change& change = changes.emplace_back(Change{slot.tensor});
      const Array gradient = gradient_of(slot);
      for (std::int64_t done = 0; done < gradient.size; done += most_at_once) {
        const Array piece = gradient.part(done, std::min(most_at_once, gradient.size - done));
        const std::vector<double> before = read_as_doubles(measures ? piece : Array{}, space());
        context_.run_on_tensor_group(Collective::Kind::broadcast, piece.bytes(), root);
        if (!measures) continue;
        const UnloggedCalls not_on_all_ranks_of_the_data_group;
        context_.queue->await_decision();
        for (std::size_t i = 0; const double now : read_as_doubles(piece, space())) {
          const double old = before[i++];
          change.squares += std::max(old * old, now * now);
          change.squared_change += (now - old) * (now - old);
        }
      }
      all_squares += change.squares;
    });
    // A gradient whose true value is 0 is all rounding, so it is judged by the others' size.
    for (const auto& [tensor, squares, squared_change] : changes) {
      if (std::sqrt(squared_change) <=
          tolerance() * std::sqrt(std::max(squares, 1e-8 * all_squares)))
        continue;
      gradient_mistake_ = concat("the gradient of ", Quoted{context_.table->tensors()[tensor].name},
                                 ", which has no mark, differs between ", ranks());
      return;
    }
  }

  /// Returns the relative difference that rounding may explain.
  [[nodiscard]] double tolerance() const {
    const Format& format = context_.layout->formats().front();
    if (std::min(format.value.bytes, format.wire.bytes) == 2) return 5e-2;
    return format.value.bytes == 4 || format.is_fixed_point() ? 1e-3 : 1e-6;
  }

  StepContext context_;
  ParameterStore* store_;
  const FrozenTensors* frozen_;
  const FixedPointSum* fixed_point_;
  PerKind<SegmentTable> gradients_;
  PerKind<SegmentTable> values_;
  Memory words_;
  std::int64_t differences_ = 0;
  std::string gradient_mistake_;
  std::string loss_mistake_;
};

}  // namespace ddp::detail
