#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/model/layout.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/step/arena.hpp"
#include "ddp/step/placement.hpp"
#include "ddp/step/step_plan.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// One rank's whole copy of the training state, and the moves of data that a step makes on it.
/// The trainer says when; this says how, through the communicator and its device.
template <Communicator C, class Rule, class T>
class Replica {
 public:
  /// Collective. Moves the layout's `Parameter`s into the arena, and gives all ranks rank 0's
  /// values and buffers.
  Replica(World& world, C& communicator, Layout& layout, const Placement& placement)
      : supervisor_{&supervisor_of(world)},
        communicator_{&communicator},
        arena_{device_, layout, placement,
               allocate_for(communicator, device_, bytes(placement.size()))},
        state_pitch_{placement.size() + state_gap},
        state_{device_.allocate(bytes(state_pitch_) * Rule::states)},
        sum_of_squares_{device_.allocate(sizeof(double))} {
    broadcast([&](const auto& send) {
      for (const Descriptor& tensor : layout.tensors()) {
        if (!tensor.is_trained) send(tensor.value);
      }
    });
    broadcast_values(layout);
  }

  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  ~Replica() = default;

  /// Collective.
  void broadcast_values(const Layout& layout) {
    broadcast([&](const auto& send) {
      send(arena_.parameter_values());
      for (const Descriptor& tensor : layout.tensors()) {
        if (tensor.is_trained && tensor.movable == nullptr) send(tensor.value);
      }
    });
  }

  void zero_gradients() { device_.template zero<T>(arena_.zeroing()); }

  /// Starts to reduce a bucket whose gradients are final, and returns at once.
  void send(std::size_t bucket) {
    device_.template assign<T>(arena_.packing(bucket));
    device_.communicate(reduce_, bucket);
  }

  void await_buckets() { device_.await_communication(); }

  /// After a failure: returns when no bucket is in flight any more.
  void abandon_buckets() { device_.abandon_communication(); }

  /// One pass for the norm of the reduced gradient, and one for all the rest.
  Decision update(const StepPlan& plan) {
    double* sum = sum_of_squares_.as<double>().data();
    device_.template measure<T>(arena_.updating(), sum);
    device_.decide(sum, {plan.total().count, plan.max_norm(), std::numeric_limits<T>::max()});
    device_.template update<Rule>(UpdateJob<T>{.segments = arena_.updating(),
                                               .state = state_.as<T>().data(),
                                               .state_pitch = state_pitch_,
                                               .coefficients = plan.coefficients()});
    return device_.finish();
  }

 private:
  /// Keeps the state arrays of a model of round size from competing for the same cache sets.
  static constexpr std::int64_t state_gap = 17 * granule;

  static std::size_t bytes(std::int64_t elements) {
    return static_cast<std::size_t>(elements) * sizeof(T);
  }

  /// Gives all ranks rank 0's copy of each array that `list` passes to its argument.
  void broadcast(const auto& list) {
    const auto task = [&](std::size_t /*unused*/) {
      in_lane([&] { list([&](std::span<std::byte> data) { communicator_->broadcast(data, 0); }); });
    };
    device_.communicate(task, 0);
    device_.await_communication();
    device_.finish();
  }

  /// A failure in the communication lane must reach the peers without waiting for the closure.
  void in_lane(FunctionRef<void()> call) const {
    const UnloggedCalls part_of_the_trainers_call;
    supervisor_->guard(call);
  }

  struct Reduce {
    Replica* replica;

    void operator()(std::size_t bucket) const {
      replica->in_lane(
          [&] { reduce_bucket(*replica->communicator_, replica->arena_.bucket(bucket)); });
    }
  };

  Supervisor* supervisor_;
  C* communicator_;
  typename C::Device device_;
  Arena<T> arena_;
  std::int64_t state_pitch_;
  Memory state_;
  Memory sum_of_squares_;
  Reduce reduce_{this};
};

}  // namespace ddp::detail
