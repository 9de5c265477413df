#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/context.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/fingerprint.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

enum class StreamKind : std::uint8_t { compute, communication };

/// Gives the largest sizes that a step needs, so that a device can allocate before the first step.
struct Workload {
  /// The number of offsets that one call of `sum_squares` covers.
  std::int64_t offsets = 0;
  /// These two are the sizes of a `CoefficientTable`.
  std::size_t coefficients = 0;
  std::size_t tensors = 1;
};

/// All that a trainer needs of a device: memory, the order of work, and the kernels of one
/// precision. `CpuBackend` and `CudaBackend` implement the first two, and `TypedBackend` the rest.
///
/// A device has two streams of work, each in order. The closure and the kernels run on the compute
/// stream, and the communicator on the other. A kernel may return before its work is done.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void prepare(const Workload& workload) = 0;
  /// Returns the memory that the kernels can reach.
  [[nodiscard]] virtual MemorySpace space() const = 0;
  /// Returns zeroed memory that kernels write, and that the host may read after `synchronize`.
  virtual Memory allocate_readable(std::size_t bytes) = 0;
  /// Returns the GPU that holds an address, or `MemorySpace::host`. `is_on_gpu` says that the
  /// address came from a `DeviceSpan`.
  [[nodiscard]] virtual int gpu_of(const void* address, bool is_on_gpu) const = 0;

  /// Returns null on the CPU, where the streams are threads.
  [[nodiscard]] virtual CUstream_st* stream(StreamKind kind) const = 0;
  /// Runs `task` on the communication stream, after all compute so far. Tasks are numbered from 0
  /// since the last `await_communication` or `abandon_communication`.
  virtual void communicate(FunctionRef<void()> task) = 0;
  /// Orders later compute after one task.
  virtual void await_task(std::size_t number) = 0;
  /// Orders later compute after all tasks, and throws what a task threw.
  virtual void await_communication() = 0;
  /// Orders later compute after all tasks of a step that has failed, and throws nothing.
  virtual void abandon_communication() = 0;
  /// Runs `task` now. Its work on `stream` is ordered as if it were on the compute stream.
  virtual void compute_on(CUstream_st* stream, FunctionRef<void()> task) = 0;
  /// Copies between the host and the device after all compute so far, and blocks until that is
  /// done. It does not wait for the communication stream.
  virtual void copy_now(std::span<const std::byte> from, void* to) = 0;
  /// Makes the work up to the next `synchronize` run even if the job fails. Both streams must be
  /// idle, and nothing may be communicated until then.
  virtual void ignore_failures() = 0;
  /// Waits for both streams, and returns the last decision.
  virtual Decision synchronize() = 0;

  /// Records when a stream finishes the work that it has been given. One thread may call it at a
  /// time.
  virtual void record_time(StreamKind kind) = 0;
  /// Returns the times recorded since the last call, in order. Both streams must be idle.
  virtual std::vector<std::chrono::steady_clock::time_point> take_times() = 0;

  /// Clears the targets.
  virtual void zero(const Segments& segments, DataType type) = 0;
  /// Writes the sources to the targets, converted. `Store::add` needs a wide `to`.
  virtual void move(const Segments& segments, DataType to, DataType from, Store how) = 0;
  /// Copies the sources to the targets. The segments count bytes.
  virtual void copy(const Segments& segments) = 0;
  /// Does the same on the communication stream, for a task. The segments count elements.
  virtual void stage(const Segments& segments, DataType type) = 0;
  virtual void fingerprint(const FingerprintJob& job, std::size_t element_bytes) = 0;
  /// Stores the sum of the squares of the sources, added in the order of `norm_order.hpp`.
  virtual void sum_squares(const Segments& segments, DataType type, double* sum, Store how) = 0;
  /// These two do the same in parts. The first writes the sum of each tile from `segments.start` to
  /// `segments.stop` at that tile's index. The range may begin and end within the rows, but must be
  /// of whole tiles, unless it ends with the last row.
  virtual void square_tiles(const Segments& segments, DataType type, double* tile_sums,
                            StreamKind on) = 0;
  virtual void add_tiles(std::span<const double> tile_sums, double* sum, Store how) = 0;
  /// Writes the sources to the targets, which must be padded, as the integers of `fixed_point.hpp`.
  virtual void encode(const Segments& segments, DataType from, Store how,
                      const Encoding& encoding) = 0;
  /// Adds the squares of the sources, which are `Fixed`, to `exact_sum`.
  virtual void sum_squares_exactly(const Segments& segments, ExactSum* exact_sum) = 0;
  /// Stores the result of `ExactSum::close`.
  virtual void close(ExactSum* exact_sum, double* sum) = 0;
  /// Decides from the squared norm whether to update, and by what factor to scale the gradient.
  /// `coefficients` must last until `synchronize`.
  virtual void decide(const double* sum_of_squares, double count, double max_norm,
                      const CoefficientTable& coefficients) = 0;
  /// Runs an optimizer's kernel with the last decision and coefficients.
  virtual void update(UpdateFunction kernel, const UpdateJob& job) = 0;
};

}  // namespace ddp::detail
