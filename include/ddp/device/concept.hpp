#pragma once

#include <concepts>
#include <cstddef>
#include <span>

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/arena_view.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/memory.hpp"

namespace ddp::detail {

/// All that the trainer needs of the hardware: memory, ordering and a few kernels.
///
/// A device has two lanes of work, each in order. The closure and the kernels run in the compute
/// lane, and the communicator in the other. Any call may return before its work is done, and only
/// `finish` makes the host wait. A device also has `update<Rule>(const UpdateJob<T>&)`, which
/// decides from the last `measure` and then updates.
template <class D>
concept Device = requires(D& device, std::size_t count, std::span<const std::byte> bytes,
                          FunctionRef<void(std::size_t)> task, ArenaView<float> arena) {
  // Zeroed memory.
  { device.allocate(count) } -> std::same_as<Memory>;
  // Copies `bytes` to an address. Either side may be on the host.
  device.copy(bytes, static_cast<void*>(nullptr));

  // `task(count)` runs in the communication lane, after all compute so far.
  device.communicate(task, count);
  // Later compute comes after all communication so far. Throws what a task threw.
  device.await_communication();
  // The same for a step that has failed. It throws nothing.
  device.abandon_communication();

  // Clears each gradient where the closure will add to it.
  device.zero(arena);
  // Copies the model's own gradients into the arena.
  device.pack(arena);
  // Takes the sum of squares of the reduced gradients.
  device.measure(std::span<const float>{});
  // Waits for both lanes, and returns the last update's decision.
  { device.finish() } -> std::same_as<Decision>;
};

}  // namespace ddp::detail
