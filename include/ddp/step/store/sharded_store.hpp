#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/error.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/store/parameter_store.hpp"
#include "ddp/step/store/sharded_gradients.hpp"
#include "ddp/step/store/sharded_values.hpp"
#include "ddp/step/store/use_history.hpp"
#include "ddp/world/control_plane.hpp"

namespace ddp::detail {

/// Keeps the values under `Zero3`, and puts the gathers and the reductions into one order on all
/// ranks, whatever their closures use.
///
/// At each `use`, the ranks exchange a small message that says which buckets each needs and how
/// many it has complete. Then all reduce the buckets that all have complete, and gather those that
/// any needs. A rank whose closure is over, or that has none, goes on exchanging these messages
/// until no closure is left.
class ShardedStore final : public ParameterStore, private ValueGatherer {
 public:
  /// Collective.
  ShardedStore(const StepContext& context, std::unique_ptr<ShardedGradients> sharded)
      : ParameterStore{std::move(sharded)},
        context_{context},
        // NOLINTNEXTLINE(*-static-cast-downcast): the base has just taken it.
        handles_{static_cast<ShardedGradients&>(gradients()).handles()},
        values_{context, handles_},
        holders_(handles_.size()) {}

  [[nodiscard]] Memory value_memory(const Slot& /*slot*/) const override { return {}; }
  [[nodiscard]] void* value_at(const Slot& slot, std::int64_t index) const override {
    return values_.at(slot, index);
  }
  void broadcast() override { values_.broadcast(); }
  void publish_shard() override { values_.note_change(); }
  void add_to(MemoryReport& report) const override { values_.add_to(report); }
  void take_from_model() override { values_.take_from_model(); }

  ValueGatherer* begin_pass(StartReduction start) override {
    start_reduction_ = start;
    complete_ = started_ = 0;
    return this;
  }

  bool defer_reduction() override {
    const std::lock_guard lock{mutex_};
    ++complete_;
    return true;
  }

  void end_pass() override {
    const std::lock_guard lock{mutex_};
    release_if([](const Held& /*any*/) { return true; });
    while (agree_on_collectives(/*asks=*/false)) {
    }
    history_.end_pass();
    start_reduction_.reset();
  }

  void with_values(List list, FunctionRef<void()> body) override {
    {
      const ValueGuard guard{*this, list};
      values_.await_whole();
      context_.queue->await_all();
      context_.queue->synchronize();
      body();
      values_.broadcast();
      context_.queue->await_all();
      context_.queue->synchronize();
    }
    agree_on_collectives(/*asks=*/false);  // This frees the buckets that are no longer held.
    values_.trim();
    gradients().free_stray_gradients();
  }

 private:
  struct Held {
    std::uint64_t use;
    std::size_t tensor;
  };

  /// The words of a message. The indices of the buckets that are needed come last.
  enum Word : std::uint8_t { is_asking, complete, first_needed };

  /// Collective, with `end_pass` on the ranks that use nothing more.
  std::uint64_t gather(List list) override {
    const std::lock_guard lock{mutex_};
    const std::uint64_t use = ++uses_;
    const std::size_t first = held_.size();
    list([&](const ShardHandle& handle) {
      if (handle.tensor() >= handles_.size() || handles_[handle.tensor()].get() != &handle)
        throw_error("a parameter was asked for that another trainer has sharded");
      held_.push_back({use, handle.tensor()});
      ++holders_[handle.tensor()];
    });
    agree_on_collectives(/*asks=*/true);
    for (const Held& held : std::span{held_}.subspan(first))
      handles_[held.tensor]->set_value(values_.value_of(context_.layout->slot_of(held.tensor)));
    return use;
  }

  /// The memory is freed when the ranks next agree.
  void release(std::uint64_t use) noexcept override {
    const std::lock_guard lock{mutex_};
    release_if([&](const Held& held) { return held.use == use; });
  }

  void release_if(const auto& is_released) {
    std::erase_if(held_, [&](const Held& held) {
      if (!is_released(held)) return false;
      if (--holders_[held.tensor] == 0) handles_[held.tensor]->set_value(nullptr);
      return true;
    });
  }

  static void fold(Bytes& total, std::span<const std::byte> part) {
    const auto merge = [&](Word word, auto choose) {
      const std::size_t merged =
          choose(read_as<std::size_t>(total, word), read_as<std::size_t>(part, word));
      copy_bytes(bytes_of(merged), &total[word * sizeof merged]);
    };
    merge(is_asking, [](std::size_t a, std::size_t b) { return a | b; });
    merge(complete, [](std::size_t a, std::size_t b) { return std::min(a, b); });
    const std::span<const std::byte> needed = part.subspan(first_needed * sizeof(std::size_t));
    total.insert(total.end(), needed.begin(), needed.end());
  }

  void sort_needed() {
    std::sort(message_.begin() + first_needed, message_.end());
    message_.erase(std::unique(message_.begin() + first_needed, message_.end()), message_.end());
  }

  /// Collective. Exchanges one message, and starts the gathers and the reductions that follow from
  /// it. Returns whether any rank has asked for values.
  bool agree_on_collectives(bool asks) {
    message_.assign({asks ? 1U : 0U, complete_});
    for (const Held& held : held_) message_.push_back(context_.layout->slot_of(held.tensor).bucket);
    sort_needed();
    const std::span<const std::byte> agreed =
        control_plane_of(*context_.world)
            .combine(context_.call(start_reduction_ ? CallName{"use"} : CallName{"with_values"}),
                     std::as_bytes(std::span{message_}),
                     [](Bytes& total, int /*rank*/, std::span<const std::byte> part) {
                       fold(total, part);
                     });
    message_.resize(agreed.size() / sizeof(std::size_t));
    copy_bytes(agreed, message_.data());
    sort_needed();

    const auto needed = std::span<const std::size_t>{message_}.subspan(first_needed);
    const bool any_asks = message_[is_asking] != 0;
    values_.keep_whole(
        needed, start_reduction_ && any_asks ? history_.advance(needed) : UseHistory::Buckets{});
    while (start_reduction_ && started_ < message_[complete])
      (*start_reduction_)(context_.buckets()[started_++]);
    return any_asks;
  }

  StepContext context_;
  std::span<const std::shared_ptr<ShardHandle>> handles_;
  ShardedValues values_;
  std::mutex mutex_;
  std::uint64_t uses_ = 0;
  std::vector<Held> held_;
  std::vector<int> holders_;  // For each tensor, the number of its entries in `held_`.
  std::optional<StartReduction> start_reduction_;  // Set during a pass.
  std::size_t complete_ = 0;
  std::size_t started_ = 0;
  std::vector<std::size_t> message_;
  UseHistory history_;
};

}  // namespace ddp::detail
