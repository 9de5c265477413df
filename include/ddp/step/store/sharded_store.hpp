#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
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
/// At each `use`, the ranks exchange a small message that says which buckets each needs and which
/// it has complete. Then all reduce the buckets that all have complete, and gather those that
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
        holders_(handles_.size()),
        complete_(divide_up(context.buckets().size(), word_bits)) {}

  [[nodiscard]] Memory value_memory(const Slot& /*slot*/) const override { return {}; }
  [[nodiscard]] void* value_at(const Slot& slot, std::int64_t index) const override {
    return values_.at(slot, index);
  }
  void broadcast() override { values_.broadcast(); }
  void sync_values() override { values_.note_change(); }
  void add_to(MemoryReport& report) const override { values_.add_to(report); }
  void take_from_model(bool from_rank_0) override { values_.take_from_model(from_rank_0); }

  ValueGatherer* begin_pass(StartReduction start) override {
    start_reduction_ = start;
    set_gatherer(this);
    return this;
  }

  bool defer_reduction(const Bucket& bucket) override {
    const std::lock_guard lock{mutex_};
    complete_[bucket.index / word_bits] |= std::size_t{1} << bucket.index % word_bits;
    return true;
  }

  void end_pass() override {
    const std::lock_guard lock{mutex_};
    set_gatherer(nullptr);
    paused_.clear();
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
      context_.order_with_frameworks();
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

  static constexpr std::size_t word_bits = std::numeric_limits<std::size_t>::digits;

  /// A message has a word that says whether the rank asks for values, then the words of
  /// `complete_`, and from here on the indices of the buckets that are needed.
  [[nodiscard]] std::size_t first_needed() const { return 1 + complete_.size(); }

  void set_gatherer(ValueGatherer* gatherer) const {
    for (const std::shared_ptr<ShardHandle>& handle : handles_) {
      if (handle) handle->set_gatherer(gatherer);
    }
  }

  /// Collective, with `end_pass` on the ranks that use nothing more.
  std::uint64_t gather(List list) override {
    const std::lock_guard lock{mutex_};
    release_if([&](const Held& held) {
      return std::find(paused_.begin(), paused_.end(), held.use) != paused_.end();
    });
    paused_.clear();
    const std::uint64_t use = ++uses_;
    const std::size_t first = held_.size();
    list([&](const ShardHandle& handle) {
      if (handle.tensor() >= handles_.size() || handles_[handle.tensor()].get() != &handle)
        throw_error("a parameter was asked for that another trainer has sharded");
      held_.push_back({use, handle.tensor()});
      ++holders_[handle.tensor()];
    });
    context_.order_with_frameworks();  // A gather may reuse memory that they still read.
    agree_on_collectives(/*asks=*/true);
    for (const Held& held : std::span{held_}.subspan(first))
      handles_[held.tensor]->set_value(values_.value_of(context_.layout->slot_of(held.tensor)));
    context_.order_with_frameworks();
    return use;
  }

  void pause(std::uint64_t use) override {
    const std::lock_guard lock{mutex_};
    context_.order_with_frameworks();
    paused_.push_back(use);
  }

  bool resume(std::uint64_t use) override {
    const std::lock_guard lock{mutex_};
    if (std::erase(paused_, use) == 0) return false;
    context_.order_with_frameworks();
    return true;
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

  void fold(Bytes& total, std::span<const std::byte> part) const {
    const std::size_t flags = first_needed() * sizeof(std::size_t);
    for (std::size_t i = 0; i < flags; ++i)
      total[i] = i < sizeof(std::size_t) ? total[i] | part[i] : total[i] & part[i];
    total.insert(total.end(), part.subspan(flags).begin(), part.end());
  }

  /// Sorts the buckets that the message needs, and returns each once.
  std::span<const std::size_t> sort_needed() {
    const auto first = message_.begin() + static_cast<std::ptrdiff_t>(first_needed());
    std::sort(first, message_.end());
    message_.erase(std::unique(first, message_.end()), message_.end());
    return std::span{message_}.subspan(first_needed());
  }

  /// Collective. Exchanges one message, and starts the gathers and the reductions that follow from
  /// it. Returns whether any rank has asked for values.
  bool agree_on_collectives(bool asks) {
    message_.assign(1, asks ? 1U : 0U);
    message_.insert(message_.end(), complete_.begin(), complete_.end());
    for (const Held& held : held_) message_.push_back(context_.layout->slot_of(held.tensor).bucket);
    sort_needed();
    const std::span<const std::byte> agreed =
        control_plane_of(*context_.world)
            .combine(context_.call(start_reduction_ ? CallName{"use or run_block"}
                                                    : CallName{"with_values"}),
                     std::as_bytes(std::span{message_}),
                     [&](Bytes& total, int /*rank*/, std::span<const std::byte> part) {
                       fold(total, part);
                     });
    message_.resize(agreed.size() / sizeof(std::size_t));
    copy_bytes(agreed, message_.data());

    const std::span<const std::size_t> needed = sort_needed();
    const bool any_asks = message_.front() != 0;
    values_.keep_whole(
        needed, start_reduction_ && any_asks ? history_.advance(needed) : UseHistory::Buckets{});
    for (std::size_t word = 0; start_reduction_ && word < complete_.size(); ++word) {
      complete_[word] &= ~message_[1 + word];
      for (std::size_t bits = message_[1 + word]; bits != 0; bits &= bits - 1) {
        const auto bit = static_cast<std::size_t>(std::countr_zero(bits));
        (*start_reduction_)(context_.buckets()[word * word_bits + bit]);
      }
    }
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
  std::vector<std::uint64_t> paused_;
  std::vector<std::size_t> complete_;  // A bit for each bucket that awaits its reduction.
  std::vector<std::size_t> message_;
  UseHistory history_;
};

}  // namespace ddp::detail
