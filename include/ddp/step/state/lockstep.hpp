#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/error.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/step/state/handles.hpp"
#include "ddp/step/state/sharded_gradients.hpp"
#include "ddp/step/state/sharded_values.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/state/use_history.hpp"
#include "ddp/step/value_guard.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Puts the traffic of `Zero3` into one order on all ranks, whatever their closures use.
///
/// At each `use` the ranks meet and say what they need and what they can send. Then all reduce the
/// buckets that all can, and gather those that any needs. A rank whose closure is over, or that has
/// none, keeps coming to the meetings until no closure is left.
class Lockstep final : public ValueLender {
 public:
  Lockstep(const Site& site, const ShardHandles& handles, ShardedValues& values,
           ShardedGradients& gradients)
      : site_{site},
        handles_{&handles},
        values_{&values},
        gradients_{&gradients},
        holders_(site.layout->tensors().size()) {}

  /// Collective, with `end_pass` on the ranks that use nothing more.
  Loan lend(List list) override {
    const std::lock_guard lock{mutex_};
    const Loan loan = ++loans_;
    const std::size_t first = held_.size();
    list([&](const ShardHandle& shard) {
      if (!handles_->contains(shard))
        throw_error("a parameter was asked for that another trainer has sharded");
      held_.push_back({loan, shard.tensor()});
      ++holders_[shard.tensor()];
    });
    meet(true);
    for (const Held& held : std::span{held_}.subspan(first)) {
      (*handles_)[held.tensor]->set_value(values_->value_of(site_.placement->slot_of(held.tensor)));
    }
    return loan;
  }

  /// The memory is freed at the next meeting.
  void take_back(Loan loan) noexcept override {
    const std::lock_guard lock{mutex_};
    release_if([&](const Held& held) { return held.loan == loan; });
  }

  void begin_pass() {
    is_in_pass_ = true;
    sendable_ = sent_ = 0;
  }

  /// The next bucket's gradients are final. It goes at a meeting.
  void mark_sendable() {
    const std::lock_guard lock{mutex_};
    ++sendable_;
  }

  /// Collective. After every bucket was marked.
  void end_pass() {
    const std::lock_guard lock{mutex_};
    release_if([](const Held& /*any*/) { return true; });
    while (meet(false)) {
    }
    history_.end_pass();
    is_in_pass_ = false;
  }

  /// Collective, outside a pass. Frees the memory of what is no longer lent.
  void tidy() {
    meet(false);
    values_->trim();
  }

 private:
  struct Held {
    Loan loan;
    std::size_t tensor;
  };

  /// A message is an array of words, with the buckets needed at its end.
  enum Word : std::uint8_t { is_asking, sendable, first_needed };

  void release_if(const auto& is_released) {
    std::erase_if(held_, [&](const Held& held) {
      if (!is_released(held)) return false;
      if (--holders_[held.tensor] == 0) (*handles_)[held.tensor]->set_value(nullptr);
      return true;
    });
  }

  static void fold(Bytes& total, int /*rank*/, std::span<const std::byte> part) {
    const auto merge = [&](Word word, auto choose) {
      const std::size_t merged =
          choose(read_as<std::size_t>(total, word), read_as<std::size_t>(part, word));
      copy_bytes(bytes_of(merged), &total[word * sizeof merged]);
    };
    merge(is_asking, [](std::size_t a, std::size_t b) { return a | b; });
    merge(sendable, [](std::size_t a, std::size_t b) { return std::min(a, b); });
    const std::span<const std::byte> needed = part.subspan(first_needed * sizeof(std::size_t));
    total.insert(total.end(), needed.begin(), needed.end());
  }

  void sort_needed() {
    std::sort(message_.begin() + first_needed, message_.end());
    message_.erase(std::unique(message_.begin() + first_needed, message_.end()), message_.end());
  }

  /// Returns whether any rank came to ask for values.
  bool meet(bool asks) {
    message_.assign({asks ? 1U : 0U, sendable_});
    for (const Held& held : held_) message_.push_back(site_.placement->slot_of(held.tensor).bucket);
    sort_needed();
    const std::span<const std::byte> agreed =
        control_plane_of(*site_.world)
            .combine(site_.call(is_in_pass_ ? CallName{"use"} : CallName{"with_values"}),
                     std::as_bytes(std::span{message_}),
                     [](Bytes& total, int rank, std::span<const std::byte> part) {
                       fold(total, rank, part);
                     });
    message_.resize(agreed.size() / sizeof(std::size_t));
    copy_bytes(agreed, message_.data());
    sort_needed();

    const auto needed = std::span<const std::size_t>{message_}.subspan(first_needed);
    const bool any_asks = message_[is_asking] != 0;
    values_->keep_whole(needed,
                        is_in_pass_ && any_asks ? history_.advance(needed) : UseHistory::Buckets{});
    while (sent_ < message_[sendable]) gradients_->send(site_.buckets()[sent_++]);
    return any_asks;
  }

  Site site_;
  const ShardHandles* handles_;
  ShardedValues* values_;
  ShardedGradients* gradients_;
  std::mutex mutex_;
  Loan loans_ = 0;
  std::vector<Held> held_;
  std::vector<int> holders_;  // By tensor.
  bool is_in_pass_ = false;
  std::size_t sendable_ = 0;
  std::size_t sent_ = 0;
  std::vector<std::size_t> message_;
  UseHistory history_;
};

}  // namespace ddp::detail
