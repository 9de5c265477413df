#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <utility>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/step/setup/formats.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/state/updater.hpp"

namespace ddp::detail {

/// A trainer's tensors, as the entries of a checkpoint. Each rank speaks for the elements that it
/// updates, so the entries do not show how they were bucketed or sharded.
class SavedTensors {
 public:
  SavedTensors(const Site& site, const Updater& updater, Updater::ValueAt value_at, bool is_sharded)
      : site_{site},
        updater_{&updater},
        value_at_{value_at},
        distribution_{is_sharded ? Distribution::sharded : Distribution::replicated} {}

  void emit(const Scope& scope, std::span<const std::string_view> state_names) const {
    if (!scope.wants_trained_tensors())
      return emit_buffers(scope.in_section(Section::model), /*wants_constants=*/false);
    emit_values(scope.in_section(Section::model));
    emit_buffers(scope.in_section(Section::model), /*wants_constants=*/true);
    if (!scope.is_for_weights()) {
      for (std::size_t i = 0; i < state_names.size(); ++i)
        emit_state(scope.in_section(Section::optimizer), i, state_names[i]);
      emit_masters(scope.in_section(Section::optimizer), "master");
    } else if (scope.is_loading()) {
      // They are read as the values are, and keep the digits that those lose.
      emit_masters(scope, "");
    }
  }

 private:
  void emit_values(const Scope& scope) const {
    for_each_slot([&](const Slot& slot, const Format& format) {
      scope.emit(entry_for(slot, "", format.value, updater_->values_of(slot, value_at_)));
    });
  }

  void emit_buffers(const Scope& scope, bool wants_constants) const {
    site_.layout->for_each_buffer([&](const TensorInfo& known, const Tensor& now) {
      // A keeper treats constants as it does the trained tensors, and copies them only when it
      // must.
      if (known.is_constant && !wants_constants) return;
      Entry entry = scope.whole_entry(known.name, now, Distribution::from_rank_0);
      if (known.is_constant && scope.is_snapshotting())
        entry.distribution = Distribution::replicated;
      entry.aliases = known.aliases;
      scope.emit(std::move(entry));
    });
  }

  /// The optimizer's array number `array`, with `suffix` after each name.
  void emit_state(const Scope& scope, std::size_t array, std::string_view suffix) const {
    for_each_slot([&](const Slot& slot, const Format& format) {
      scope.emit(entry_for(slot, suffix, format.wide, updater_->piece_of(slot.tensor, array)));
    });
  }

  void emit_masters(const Scope& scope, std::string_view suffix) const {
    for_each_slot([&](const Slot& slot, const Format& format) {
      if (format.has_master())
        scope.emit(entry_for(slot, suffix, format.wide, updater_->masters_of(slot.tensor)));
    });
  }

  void for_each_slot(FunctionRef<void(const Slot&, const Format&)> use) const {
    for (std::size_t i = 0; i < site_.layout->tensors().size(); ++i) {
      if (!site_.layout->tensors()[i].is_trained) continue;
      const Slot& slot = site_.placement->slot_of(i);
      use(slot, site_.buckets()[slot.bucket].format);
    }
  }

  [[nodiscard]] Entry entry_for(const Slot& slot, std::string_view suffix, DataType type,
                                const TensorSlice& piece) const {
    const TensorInfo& tensor = site_.tensor(slot);
    return {.name = concat(tensor.name, suffix.empty() ? "" : ".", suffix),
            .type = type,
            .shape = tensor.shape,
            .order = tensor.order,
            .distribution = distribution_,
            .slice = piece,
            .aliases = tensor.aliases};
  }

  Site site_;
  const Updater* updater_;
  Updater::ValueAt value_at_;
  Distribution distribution_;
};

}  // namespace ddp::detail
