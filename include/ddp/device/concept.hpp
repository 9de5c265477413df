#pragma once

#include <concepts>
#include <cstddef>

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/context.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/fingerprint.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/device/stamps.hpp"

namespace ddp::detail {

/// How the library works the device that a tag such as `Cpu` names. Each specialisation is a
/// `Device`.
template <class Tag>
class Driver {};

/// The driver of a policy's `Device`.
template <class Policy>
using DriverOf = Driver<typename Policy::Device>;

/// All that the trainer needs of the hardware: memory, ordering and a few kernels.
///
/// A device has two lanes of work, each in order. The closure and the kernels run in the compute
/// lane, and the communicator in the other. A kernel may return before its work is done. A device
/// also has `update<Rule, Value, Grad>(const UpdateJob&)`, which follows the last `decide`.
template <class D>
concept Device = requires(D& device, std::size_t count, FunctionRef<void()> task, Segments segments,
                          double* sum, ExactSum* exact_sum) {
  D{DeviceContext{}};
  device.prepare(Workload{});

  // The memory that its kernels reach.
  { device.space() } -> std::same_as<MemorySpace>;
  // Zeroed memory that its kernels write, and that the host reads after `finish`.
  { device.allocate_readable(count) } -> std::same_as<Memory>;
  // The GPU that holds an address, or `MemorySpace::host`. The flag marks a `DeviceSpan`'s.
  { device.gpu_of(sum, false) } -> std::same_as<int>;

  { device.stamps() } -> std::same_as<Stamps&>;

  // `task` runs in the communication lane, after all compute so far.
  device.communicate(task);
  // Later compute comes after one task. They are numbered from 0 since the last of the next two.
  device.await_task(count);
  // Later compute comes after all communication so far. Throws what a task threw.
  device.await_communication();
  // The same for a step that has failed. It throws nothing.
  device.abandon_communication();
  // Runs `task` now. What it gives another stream is ordered as if it were in the compute lane.
  device.compute_on(nullptr, task);

  // Clears the targets.
  device.template zero<float>(segments);
  // Writes the sources to the targets, converted to the first type.
  device.template move<float, float, Store::assign>(segments);
  // Writes the sum of the squares of the sources, taken in the order of `norm_order.hpp`.
  device.template measure<float>(segments, sum, Store::assign);
  // Writes the sources to the targets, which are padded, as terms: see `fixed_point.hpp`.
  device.template encode<float, Store::assign>(segments, Encoding{});
  device.template fingerprint<std::uint32_t>(FingerprintJob{});
  // Adds the squares of the sources, which are `Fixed`, to a exact_sum's.
  device.measure_exactly(segments, exact_sum);
  device.close(exact_sum, sum);
  device.decide(sum, DecisionInputs{});
  // They must last until `finish`.
  device.template set_coefficients<float>(CoefficientTable{});
  // Both lanes must be idle, and nothing may be communicated until `finish`. Up to then the work
  // is done even if the job fails.
  device.seal();
  // Waits for both lanes, and returns the last decision.
  { device.finish() } -> std::same_as<Decision>;
};

/// A device whose communication lane is a CUDA stream, which each call of a communicator is given.
template <class D>
concept HasStreams = requires(const D& device) {
  { device.communication_stream() } -> std::same_as<CUstream_st*>;
};

}  // namespace ddp::detail
