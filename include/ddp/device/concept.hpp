#pragma once

#include <concepts>
#include <cstddef>
#include <span>

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

/// All that the trainer needs of the hardware: memory, ordering and a few kernels.
///
/// A device has two lanes of work, each in order. The closure and the kernels run in the compute
/// lane, and the communicator in the other. A kernel may return before its work is done. A device
/// also has `update<Rule>(const UpdateJob<T>&)`, which follows the last `decide`.
template <class D>
concept Device = requires(D& device, std::size_t count, std::span<const std::byte> bytes,
                          FunctionRef<void(std::size_t)> task, Segments segments, double* sum) {
  // Zeroed memory.
  { device.allocate(count) } -> std::same_as<Memory>;
  // Copies `bytes` to an address, and returns when that is done. Either side may be on the host.
  device.copy(bytes, static_cast<void*>(nullptr));

  // `task(count)` runs in the communication lane, after all compute so far.
  device.communicate(task, count);
  // Later compute comes after all communication so far. Throws what a task threw.
  device.await_communication();
  // The same for a step that has failed. It throws nothing.
  device.abandon_communication();

  // Clears the targets.
  device.template zero<float>(segments);
  // Copies the sources to the targets.
  device.template assign<float>(segments);
  // Writes the sum of the squares of the sources, taken in the order of `norm_order.hpp`.
  device.template measure<float>(segments, sum);
  device.decide(sum, DecisionInputs{});
  // Waits for both lanes, and returns the last decision.
  { device.finish() } -> std::same_as<Decision>;
};

}  // namespace ddp::detail
