#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/context.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/model/layout.hpp"
#include "ddp/policy/communicator/channel.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/policy/stream/stream.hpp"
#include "ddp/step/arena.hpp"
#include "ddp/step/placement.hpp"
#include "ddp/step/residence.hpp"
#include "ddp/step/step_plan.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// One rank's whole copy of the training state, and the moves of data that a step makes on it.
/// The trainer says when; this says how, through the communicator and its device.
template <Communicator C, class Rule, class T>
class Replica {
 public:
  /// Collective. Moves the layout's `Parameter`s into the arena.
  Replica(World& world, C& communicator, Stream compute, Layout& layout, const Placement& placement)
      : world_{&world},
        device_{DeviceContext{&supervisor_of(world), compute.handle}},
        channel_{communicator, device_},
        arena_{device_.space(), layout, placement, channel_.allocate(bytes(placement.size()))},
        state_pitch_{placement.size() + state_gap},
        state_{device_.space().allocate(bytes(state_pitch_) * Rule::states)},
        sum_of_squares_{device_.space().allocate(sizeof(double))} {
    require_reachable(device_, layout.tensors());
    device_.prepare({placement.size(), placement.groups().size() * Rule::coefficients});
  }

  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  ~Replica() = default;

  /// Collective. All ranks take rank 0's.
  void broadcast_values(const Layout& layout) {
    broadcast([&](const auto& send) {
      send(arena_.parameter_values());
      for (const Descriptor& tensor : layout.tensors()) {
        if (tensor.is_trained && tensor.movable == nullptr) send(tensor.value);
      }
    });
  }

  /// Collective. A buffer that is not on the device goes through the world.
  void broadcast_buffers(const Layout& layout) {
    std::vector<std::span<std::byte>> on_device;
    for (const Descriptor& tensor : layout.tensors()) {
      if (tensor.is_trained || tensor.value.empty()) continue;
      if (device_.gpu_of(tensor.value.data(), tensor.is_device_span) == device_.space().gpu()) {
        on_device.push_back(tensor.value);
      } else {
        copy_bytes(world_->broadcast(tensor.value), tensor.value.data());
      }
    }
    broadcast([&](const auto& send) {
      for (const std::span<std::byte> buffer : on_device) send(buffer);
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
  void abandon_buckets() {
    channel_.abort();
    device_.abandon_communication();
  }

  /// One pass for the norm of the reduced gradient, and one for all the rest.
  Decision update(const StepPlan& plan) {
    double* sum = sum_of_squares_.as<double>().data();
    device_.template measure<T>(arena_.updating(), sum);
    device_.decide(sum, {plan.total().count, plan.max_norm(), std::numeric_limits<T>::max()});
    device_.template update<Rule>(UpdateJob<T>{.segments = arena_.updating(),
                                               .state = state_.as<T>().data(),
                                               .state_pitch = state_pitch_,
                                               .coefficients = plan.coefficients()});
    return finish();
  }

 private:
  /// Keeps the state arrays of a model of round size from competing for the same cache sets.
  static constexpr std::int64_t state_gap = 17 * granule;

  static std::size_t bytes(std::int64_t elements) {
    return static_cast<std::size_t>(elements) * sizeof(T);
  }

  Decision finish() {
    const Decision decision = device_.finish();
    channel_.throw_if_failed();
    return decision;
  }

  /// Gives all ranks rank 0's copy of each array that `list` passes to its argument.
  void broadcast(const auto& list) {
    const auto task = [&](std::size_t /*unused*/) {
      in_lane([&] { list([&](std::span<std::byte> data) { channel_.broadcast(data); }); });
    };
    device_.communicate(task, 0);
    device_.await_communication();
    finish();
  }

  /// A failure in the communication lane must reach the peers without waiting for the closure.
  void in_lane(FunctionRef<void()> call) const {
    const UnloggedCalls part_of_the_trainers_call;
    supervisor_of(*world_).guard(call);
  }

  struct Reduce {
    Replica* replica;
    void operator()(std::size_t bucket) const {
      replica->in_lane([&] { replica->channel_.reduce(replica->arena_.bucket(bucket)); });
    }
  };

  World* world_;
  typename C::Device device_;
  Channel<C> channel_;
  Arena<T> arena_;
  std::int64_t state_pitch_;
  Memory state_;
  Memory sum_of_squares_;
  Reduce reduce_{this};
};

}  // namespace ddp::detail
