#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/data/seed.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/sampler_registry.hpp"

namespace ddp::detail {

/// Finds samplers that differ between the ranks, or that were left out of a checkpoint.
class SamplerCheck {
 public:
  explicit SamplerCheck(const SamplerRegistry& registry) : registry_{&registry} {}

  /// Returns a hash of what `describe` returns.
  [[nodiscard]] std::uint64_t fingerprint() const {
    std::uint64_t all = 0;
    registry_->for_each([&](const Record& record, bool is_in_step) {
      const auto& [position, micro_batch, first, mixture] = record.last;
      all = derive_seed(all, record.order);
      if (!is_in_step) return;
      all = derive_seed(all, position.passed, position.global_batch, micro_batch);
      for (std::size_t set = 0; set < mixture.weights.size(); ++set)
        all =
            derive_seed(all, std::bit_cast<std::int64_t>(mixture.weights[set]), mixture.dealt[set]);
    });
    return all;
  }

  /// Returns one line for each sampler.
  [[nodiscard]] std::string describe() const {
    std::string text;
    registry_->for_each([&](const Record& record, bool is_in_step) {
      const auto& [position, micro_batch, first, mixture] = record.last;
      text += record.options;
      if (is_in_step) {
        text += concat(", which has dealt ", position.passed, " of them, at a global batch of ",
                       position.global_batch, " and a micro-batch of ", micro_batch);
      }
      if (is_in_step && !mixture.weights.empty()) {
        text += concat(", with the weights ", list_numbers(mixture.weights), " and ",
                       list_numbers(mixture.dealt), " samples from its data sets");
      }
      text += '\n';
    });
    return text;
  }

  /// Returns the index of this rank's first micro-batch in the running step's batch, if it has one.
  [[nodiscard]] std::optional<std::int64_t> first_micro_batch() const {
    std::optional<std::int64_t> first;
    registry_->for_each([&](const Record& record, bool is_in_step) {
      if (is_in_step && !first && record.serial > batches_seen_)
        first = record.last.first_micro_batch;
    });
    return first;
  }

  /// Call it once in each step, before the update. Throws if a load is followed by old samples.
  void note_step() {
    registry_->list_positions(batches_seen_, now_);
    if (now_.empty()) return;
    if (std::exchange(is_loaded_, false)) require_progress();
    batches_seen_ = registry_->batches();
    std::swap(fed_, now_);
  }

  /// A checkpoint has these positions only if a sampler has fed a step.
  void emit(const Scope& scope) {
    if (scope.is_saving() && fed_.empty()) return;
    std::vector<Position> positions = scope.is_saving() ? fed_ : std::vector<Position>{};
    constexpr std::size_t fields = sizeof(Position) / sizeof(std::int64_t);
    const auto resize = [&](std::size_t length) {
      positions.resize((length + fields - 1) / fields);
      return reinterpret_cast<std::byte*>(positions.data());
    };
    const std::size_t length = positions.size() * fields;
    scope.emit({.name = "samplers",
                .type = data_type_of<std::int64_t>(),
                .shape = {length},
                .distribution = Distribution::from_rank_0,
                .slice = {resize(length), 0, static_cast<std::int64_t>(length)},
                .resize = resize,
                .is_read_early = true,
                .is_optional = true});
    if (!scope.is_loading() || scope.is_replaying()) return;
    fed_ = positions;
    is_loaded_ = true;
    batches_seen_ = registry_->batches();
  }

 private:
  using Position = SamplerPosition;
  using Record = SamplerRecord;

  /// One sampler that continues is enough, since the others may serve for validation.
  void require_progress() const {
    std::optional<std::int64_t> passed;
    for (const Position& saved : fed_) {
      for (const Position& now : now_) {
        if (saved.order != now.order) continue;
        if (now.passed > saved.passed) return;
        if (saved.is_as_new == 0) passed = saved.passed;
      }
    }
    if (!passed) return;
    throw_error("a sampler is dealing samples that were trained on: it had dealt ", *passed,
                " when the state was saved, and has started again. Give it as an extra to the "
                "ddp::Checkpoints, ddp::LiveState, save() and load(), or give it another seed");
  }

  const SamplerRegistry* registry_;
  std::int64_t batches_seen_ = 0;
  std::vector<Position> fed_;  // The positions of the samplers that fed the last step.
  std::vector<Position> now_;
  bool is_loaded_ = false;
};

}  // namespace ddp::detail
