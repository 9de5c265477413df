#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/model/parameter_table.hpp"

namespace ddp::detail {

/// Records which trained tensors are frozen now, and which have optimizer state. A tensor gets that
/// state when a step first finds it unfrozen, and keeps it from then on.
class FrozenTensors {
 public:
  /// `tensors` must outlive it.
  explicit FrozenTensors(std::span<const TensorInfo> tensors)
      : tensors_{tensors}, flags_(tensors.size()) {}

  [[nodiscard]] bool is_frozen(std::size_t tensor) const { return flags_[tensor].is_frozen; }
  /// Returns false if no tensor has ever been frozen.
  [[nodiscard]] bool is_in_use() const { return is_in_use_; }
  /// Returns whether the tensor has state, or gets it in the next step.
  [[nodiscard]] bool needs_state(std::size_t tensor) const {
    return tensors_[tensor].is_trained && (flags_[tensor].has_state || !is_frozen(tensor));
  }

  /// Returns `needs_state` for each tensor.
  [[nodiscard]] std::vector<bool> all_that_need_state() const {
    std::vector<bool> all(flags_.size());
    for (std::size_t tensor = 0; tensor < all.size(); ++tensor) all[tensor] = needs_state(tensor);
    return all;
  }

  void set(std::size_t tensor, bool is_frozen) {
    flags_[tensor].is_frozen = is_frozen;
    if (!has_begun_) {
      flags_[tensor].began_frozen = is_frozen;
      flags_[tensor].was_set = true;
    }
    is_in_use_ = has_changed_ = true;
  }

  /// Returns whether anything has changed since the last step began.
  bool begin_step() {
    has_begun_ = true;
    if (!std::exchange(has_changed_, false)) return false;
    keep_state();
    return true;
  }

  /// Saves or loads the flags, which a checkpoint has only if they are in use. Returns for each
  /// tensor whether the checkpoint has its state.
  std::vector<bool> emit(const Scope& scope) {
    // A snapshot must have all the state that its commit has promised.
    if (scope.is_committing()) keep_state();
    // A commit always has this entry, so that a regrouping notices if it takes a first freeze back.
    const bool has_entry =
        is_in_use_ || !scope.is_saving() || scope.is_committing() || scope.is_snapshotting();
    const bool is_saved =
        has_entry && scope.save_or_load_optional("has_frozen_tensors",
                                                 scope.is_saving() && is_in_use_ ? 1 : 0) != 0;
    if (!is_saved && !scope.is_loading()) return std::vector<bool>(flags_.size(), true);
    const Scope words = scope.child("frozen");
    std::vector<bool> has_state(flags_.size());
    for (std::size_t tensor = 0; tensor < flags_.size(); ++tensor) {
      if (!tensors_[tensor].is_trained) continue;
      if (const std::size_t original = tensors_[tensor].original; original != tensor) {
        has_state[tensor] = has_state[original];
        flags_[tensor] = flags_[original];
        continue;
      }
      const Flags saved =
          decode(is_saved ? words.save_or_load(tensors_[tensor].name, encode(tensor)) : 0);
      has_state[tensor] = saved.has_state;
      if (scope.is_loading()) adopt(flags_[tensor], saved, scope.is_replaying());
    }
    if (scope.is_loading()) {
      is_in_use_ = is_in_use_ || is_saved;
      has_begun_ = has_changed_ = true;
    }
    return has_state;
  }

 private:
  struct Flags {
    bool is_frozen = false;
    /// Whether it was frozen before the trainer's first step or load.
    bool began_frozen = false;
    bool has_state = false;
    /// Whether this program has set `began_frozen`. It is not saved.
    bool was_set = false;
  };

  /// Makes each tensor that needs state now keep it, even if it is frozen later.
  void keep_state() {
    for (std::size_t tensor = 0; tensor < flags_.size(); ++tensor)
      flags_[tensor].has_state = needs_state(tensor);
  }

  [[nodiscard]] std::int64_t encode(std::size_t tensor) const {
    return (is_frozen(tensor) ? 1 : 0) + (flags_[tensor].began_frozen ? 2 : 0) +
           (needs_state(tensor) ? 0 : 4);
  }

  static Flags decode(std::int64_t word) {
    return {word % 2 == 1, word / 2 % 2 == 1, word / 4 == 0};
  }

  /// The saved flags come back, unless this program has said otherwise than the one that saved.
  static void adopt(Flags& own, const Flags& saved, bool is_replay) {
    if (is_replay || !own.was_set || own.began_frozen == saved.began_frozen) {
      own.is_frozen = saved.is_frozen;
      own.began_frozen = saved.began_frozen;
    }
    own.has_state = saved.has_state;
  }

  std::span<const TensorInfo> tensors_;
  std::vector<Flags> flags_;
  bool is_in_use_ = false;
  bool has_begun_ = false;
  bool has_changed_ = true;
};

}  // namespace ddp::detail
