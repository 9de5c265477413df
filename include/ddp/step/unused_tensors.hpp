#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/optimizer/frozen_tensors.hpp"
#include "ddp/step/trainer_setup.hpp"

namespace ddp::detail {

/// Tracks the tensors that a step leaves untouched, since no closure of any rank used them.
///
/// A tensor counts its own updates, as in PyTorch. So the tensors that share a row of the
/// `CoefficientTable` are those of one group that have the same options and have missed as many
/// updates. A frozen tensor has no row, and misses every update.
class UnusedTensors {
 public:
  struct Row {
    std::size_t group = 0;
    ParameterOptions options;
    std::int64_t missed = 0;
  };

  /// All three arguments must outlive it.
  UnusedTensors(std::span<const TensorInfo> tensors, std::span<const OptimizerKernels> groups,
                const FrozenTensors& frozen)
      : tensors_{tensors},
        groups_{groups},
        frozen_{&frozen},
        marks_(tensors.size()),
        is_used_(tensors.size()),
        missed_(tensors.size()),
        row_of_(tensors.size() + 1, CoefficientTable::untouched) {
    list_tensors();
  }

  /// Call it before a step if the frozen tensors or the counts of missed updates have changed.
  void list_tensors() {
    trained_.clear();
    frozen_list_.clear();
    for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      row_of_[tensor] = CoefficientTable::untouched;
      if (tensors_[tensor].is_trained)
        (frozen_->is_frozen(tensor) ? frozen_list_ : trained_).push_back(tensor);
    }
    unused_ = trained_;
    assign_rows();
  }

  /// Records that the running closure has named the tensor in `unused`. A tied tensor must be named
  /// once for each of its visits.
  void mark_unused(std::size_t tensor) { ++marks_[tensor]; }

  /// Returns whether the running closure has said that it does not use the tensor, or cannot use it
  /// since another rank holds it.
  [[nodiscard]] bool is_marked(std::size_t tensor) const {
    return marks_[tensor] >= tensors_[tensor].visits || !tensors_[tensor].is_held;
  }

  /// Returns false on a rank that holds no tensor, whose closure works for other stages.
  [[nodiscard]] bool are_all_marked() const {
    const auto is_held = [&](std::size_t tensor) { return tensors_[tensor].is_held; };
    return (trained_.empty() || std::any_of(trained_.begin(), trained_.end(), is_held)) &&
           std::all_of(trained_.begin(), trained_.end(),
                       [&](std::size_t tensor) { return is_marked(tensor); });
  }

  [[nodiscard]] std::size_t trained_tensors() const { return trained_.size(); }

  /// A closure with neither a count nor a loss uses nothing, so that the result does not depend on
  /// the number of ranks. The copies of a tied tensor are used if one of them is.
  void end_closure(const Loss& loss) {
    for (const std::size_t tensor : unused_) {
      if ((loss.count != 0 || loss.sum != 0) && !is_marked(tensor))
        is_used_[tensors_[tensor].original] = true;
    }
    std::erase_if(unused_,
                  [&](std::size_t tensor) { return bool{is_used_[tensors_[tensor].original]}; });
    std::fill(is_used_.begin(), is_used_.end(), false);
    std::fill(marks_.begin(), marks_.end(), 0);
  }

  /// Returns the tensors that none of this rank's closures in the step has used, in rising order.
  [[nodiscard]] std::span<const std::size_t> unused() const { return unused_; }

  [[nodiscard]] std::span<const Row> rows() const { return rows_; }

  /// Excludes the tensors that no rank has used from the update. Returns each tensor's row, which
  /// holds until `end_step`.
  std::span<const std::int32_t> exclude(std::span<const std::size_t> unused_by_all) {
    unused_.assign(unused_by_all.begin(), unused_by_all.end());
    for (const std::size_t tensor : unused_) row_of_[tensor] = CoefficientTable::untouched;
    return row_of_;
  }

  void end_step(bool has_updated) {
    for (const std::size_t tensor : unused_) missed_[tensor] += has_updated ? 1 : 0;
    for (const std::size_t tensor : frozen_list_) missed_[tensor] += has_updated ? 1 : 0;
    if (!unused_.empty()) assign_rows();
    unused_ = trained_;
  }

  /// A checkpoint has these counts only if some are not zero.
  void emit(const Scope& scope) {
    const bool has_missed =
        std::any_of(missed_.begin(), missed_.end(), [](std::int64_t missed) { return missed > 0; });
    if (scope.is_saving() && !has_missed) return;
    const bool is_saved =
        scope.save_or_load_optional("has_missed_updates", scope.is_saving() ? 1 : 0) != 0;
    const Scope counts = scope.child("missed_updates");
    for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      missed_[tensor] = missed_[tensors_[tensor].original];
      if (!tensors_[tensor].is_trained || tensors_[tensor].is_copy) continue;
      const auto missed =
          is_saved ? counts.save_or_load(tensors_[tensor].name, missed_[tensor]) : 0;
      if (scope.is_loading()) missed_[tensor] = missed;
    }
    if (scope.is_loading()) list_tensors();
  }

 private:
  void assign_rows() {
    const auto key = [&](std::size_t tensor) {
      const ParameterOptions& options = tensors_[tensor].options;
      return std::tuple{tensors_[tensor].group, missed_[tensor], bool{options.weight_decay},
                        options.lr_scale};
    };
    sorted_ = trained_;
    std::sort(sorted_.begin(), sorted_.end(),
              [&](std::size_t a, std::size_t b) { return key(a) < key(b); });
    rows_.clear();
    std::size_t start = 0;
    std::size_t end = 0;
    for (std::size_t i = 0; i < sorted_.size(); ++i) {
      const std::size_t tensor = sorted_[i];
      if (i == 0 || key(tensor) != key(sorted_[i - 1])) {
        const std::size_t group = tensors_[tensor].group;
        rows_.push_back({group, tensors_[tensor].options, missed_[tensor]});
        start = std::exchange(end, end + groups_[group].coefficients);
      }
      row_of_[tensor] = static_cast<std::int32_t>(start);
    }
  }

  std::span<const TensorInfo> tensors_;
  std::span<const OptimizerKernels> groups_;
  const FrozenTensors* frozen_;
  std::vector<std::size_t> trained_;  // It leaves out the frozen ones.
  std::vector<std::size_t> frozen_list_;
  std::vector<std::size_t> unused_;
  std::vector<std::size_t> sorted_;  // Kept, so that a step allocates nothing.
  std::vector<Row> rows_;
  // These have an element for each tensor.
  std::vector<std::size_t> marks_;
  std::vector<bool> is_used_;
  std::vector<std::int64_t> missed_;
  std::vector<std::int32_t> row_of_;  // It has one more, which is always untouched.
};

}  // namespace ddp::detail
