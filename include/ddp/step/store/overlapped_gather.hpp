#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/at_fork.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/error.hpp"
#include "ddp/model/value_gate.hpp"
#include "ddp/step/context.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/wait.hpp"

namespace ddp::detail {

/// Lets the gathers of the new values go on after their step has returned, under `overlap_gather`.
/// Each `Parameter` has a `ValueGate`, at which its readers wait.
///
/// A pointer that the program has kept bypasses the gate. So a bucket is left in flight only if the
/// step's closures have requested all its values, and the other ranks' shards hold
/// NaNs until they arrive. Each rank decides that alone, since it changes no collective.
class OverlappedGather {
 public:
  /// Returns the collective that gathers a bucket.
  using Describe = FunctionRef<Collective(const Bucket&)>;

  /// Returns whether the option is set, and can have its effect. An elastic job copies the values
  /// after each step, and a GPU's readers would each need their own stream to wait. A shared update
  /// gathers nothing.
  static bool is_possible(const StepContext& context) {
    return context.stage.overlaps_gather && context.world->size() > 1 &&
           context.shared_update == nullptr &&
           context.backend->space().gpu() == MemorySpace::host &&
           context.queue->communicator().may_overlap() &&
           supervisor_of(*context.world).elastic() == nullptr;
  }

  explicit OverlappedGather(const StepContext& context)
      : context_{context}, gates_(context.table->tensors().size()) {
    for (const Bucket& bucket : context.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (slot.size == 0 || !context.tensor(slot).is_value_movable()) continue;
        gates_[slot.tensor] = std::make_shared<ValueGate>();
        gates_[slot.tensor]->set_await([this, &bucket] { await_count(count_through(bucket)); });
      }
    }
    ForkHandlers::add(lifetime_, [gates = gates_] { return prepare_fork(gates); });
  }

  OverlappedGather(const OverlappedGather&) = delete;
  OverlappedGather& operator=(const OverlappedGather&) = delete;

  /// Waits for the gathers, which need nothing more from the peers' programs. A value that has not
  /// arrived then refuses every use but an assignment.
  ~OverlappedGather() {  // NOLINT(bugprone-exception-escape): a gate opens only if it cannot throw.
    if (started_ > 0) context_.queue->drain();
    for (const Bucket& bucket : context_.buckets()) {
      for_each_gate(bucket, [&](const Slot& slot, ValueGate& gate) {
        if (arrived_ >= count_through(bucket)) gate.open();
        gate.abandon([name = context_.tensor(slot).name] {
          throw_error(Quoted{name},
                      " is partly updated, since its gather failed; build the model anew, and "
                      "resume from the last checkpoint");
        });
      });
    }
  }

  /// Returns null for storage that the model owns.
  [[nodiscard]] const std::shared_ptr<ValueGate>& gate_of(const Slot& slot) const {
    return gates_[slot.tensor];
  }

  /// Call it when a step begins.
  void forget_requests() {
    for (const std::shared_ptr<ValueGate>& gate : gates_) {
      if (gate) gate->forget_request();
    }
  }

  /// Collective, after `finish`. Starts the gathers from the last bucket to the first, and waits
  /// for those that cannot be left in flight.
  void start(Describe describe) {
    // The first closure may be the only one to request the values, and keep their pointers.
    const bool is_first = started_ == 0;
    const std::span<const Bucket> buckets = context_.buckets();
    std::uint32_t needed_now = 0;
    arrived_ = 0;
    started_ = static_cast<std::uint32_t>(buckets.size());
    for (std::size_t index = buckets.size(); index-- > 0;) {
      const Bucket& bucket = buckets[index];
      Collective gather = describe(bucket);
      gather.on_done = on_arrival_;
      if (are_all_requested(bucket) && gather.chunks.empty() && !is_first) {
        close(bucket, gather.data);
      } else if (!gather.data.empty() || !gather.chunks.empty()) {
        needed_now = count_through(bucket);
      }
      context_.queue->start(gather);
    }
    context_.queue->timeline().time(StepEvent::Kind::waiting, [&] { await_count(needed_now); });
  }

  /// Waits for all values, and opens their gates. Any thread may call it.
  void finish() {
    await_count(started_);
    open_all(gates_);
  }

 private:
  /// It runs on the communication thread.
  struct OnArrival {
    FutexWord* arrived;

    void operator()() const {
      ++*arrived;
      futex_wake_all(*arrived);
    }
  };

  static void open_all(std::span<const std::shared_ptr<ValueGate>> gates) {
    for (const std::shared_ptr<ValueGate>& gate : gates) {
      if (gate) gate->open();
    }
  }

  /// A forked child has no communication thread, so its values must arrive before the fork. The
  /// step of another thread may then close a gate again, while the shared pages are being copied.
  static ForkHandlers::Finish prepare_fork(const std::vector<std::shared_ptr<ValueGate>>& gates) {
    std::vector<std::pair<std::shared_ptr<ValueGate>, std::uint64_t>> closings;
    for (const std::shared_ptr<ValueGate>& gate : gates) {
      if (gate) closings.emplace_back(gate, gate->closings());
    }
    std::exception_ptr error = std::make_exception_ptr(
        Error{"this process was forked before a weight had arrived; fork between steps, on the "
              "thread that makes them"});
    try {
      // A communicator that forks within a trainer's collective would wait for itself.
      if (!UnloggedCalls::active()) open_all(gates);
    } catch (const Error&) {
      error = std::current_exception();
    }
    return [closings = std::move(closings), error](bool is_child) {
      if (!is_child) return;
      for (const auto& [gate, count] : closings) gate->note_fork(count, error);
    };
  }

  /// Returns the number of gathers up to and including the bucket's.
  [[nodiscard]] std::uint32_t count_through(const Bucket& bucket) const {
    return static_cast<std::uint32_t>(context_.buckets().size() - bucket.index);
  }

  void for_each_gate(const Bucket& bucket,
                     FunctionRef<void(const Slot&, ValueGate&)> action) const {
    for (const Slot& slot : bucket.slots) {
      if (gates_[slot.tensor]) action(slot, *gates_[slot.tensor]);
    }
  }

  [[nodiscard]] bool are_all_requested(const Bucket& bucket) const {
    return std::all_of(bucket.slots.begin(), bucket.slots.end(), [&](const Slot& slot) {
      return !gates_[slot.tensor] || gates_[slot.tensor]->was_requested();
    });
  }

  void close(const Bucket& bucket, std::span<std::byte> values) const {
    if (values.empty()) return;
    for_each_gate(bucket, [](const Slot& /*slot*/, ValueGate& gate) { gate.close(); });
    const DataType type = bucket.format.value;
    for (const std::span<std::byte> others :
         {values.first(type.size_of(bucket.own_start)),
          values.subspan(type.size_of(bucket.own_start + bucket.own_size))}) {
      // A number whose bits are all set is a NaN in every floating-point type.
      std::fill(others.begin(), others.end(), std::byte{0xFF});
    }
  }

  /// It needs no deadline, since the communication thread has one, and its failure aborts the job.
  void await_count(std::uint32_t count) {
    const ScopedTimer timer{Activity::waiting};
    for (std::uint32_t seen = arrived_; seen < count; seen = arrived_) {
      supervisor_of(*context_.world).throw_if_failed();
      futex_wait(arrived_, seen, Wait::nap);
    }
  }

  StepContext context_;
  std::vector<std::shared_ptr<ValueGate>> gates_;  // By tensor.
  std::uint32_t started_ = 0;
  FutexWord arrived_ = 0;
  OnArrival on_arrival_{&arrived_};
  std::shared_ptr<const void> lifetime_ = std::make_shared<char>();
};

}  // namespace ddp::detail
