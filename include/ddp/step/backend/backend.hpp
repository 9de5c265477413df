#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/context.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/fingerprint.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/policy/stream.hpp"
#include "ddp/step/backend/timeline.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp::detail {

/// One call of the communicator, in place.
struct Exchange {
  enum class Kind : std::uint8_t {
    /// Sums a bucket of gradients: all of it, or under sharding at least this rank's part.
    reduce,
    /// Sums the numbers that the norm is kept in: `double`, or under `Reproducible` `Fixed`.
    sum,
    all_gather,
    /// From rank 0.
    broadcast,
  };

  Kind kind = Kind::broadcast;
  std::span<std::byte> data;
  DataType type{};
  std::size_t bucket = 0;
  std::span<const std::string_view> names{};
};

/// A device, its communicator and the kernels for one optimizer and precision, with their types as
/// values. So the code that decides where the training state lives is compiled once, and not for
/// each combination of policies. See `Device` for the meaning of the calls.
class Backend {
 public:
  /// Names an exchange until the next `await_all`.
  using Ticket = std::size_t;

  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual MemorySpace space() const = 0;
  [[nodiscard]] virtual int gpu_of(const void* address, bool is_on_gpu) const = 0;
  /// Collective. Zeroed memory that is exchanged fastest.
  virtual Memory allocate_shared(std::size_t bytes) = 0;
  virtual Memory allocate_readable(std::size_t bytes) = 0;
  virtual Timeline& timeline() = 0;
  virtual void prepare(const Workload& workload) = 0;

  /// Every rank starts the same exchanges in the same order.
  virtual Ticket start(const Exchange& exchange) = 0;
  virtual void await(Ticket ticket) = 0;
  virtual void await_all() = 0;
  virtual void abandon() = 0;
  [[nodiscard]] virtual Stream compute_stream() const = 0;
  virtual void compute_on(CUstream_st* stream, FunctionRef<void()> task) = 0;
  /// Waits as `finish` does, and then seals the device.
  virtual void seal() = 0;
  virtual Decision finish() = 0;
  /// Waits as `finish` does, but a seal stays.
  virtual Decision await_decision() = 0;

  virtual void zero(const Segments& segments, DataType type) = 0;
  /// `Store::add` needs a wide `to`.
  virtual void move(const Segments& segments, DataType to, DataType from, Store how) = 0;
  /// The segments count bytes.
  virtual void copy(const Segments& segments) = 0;
  /// It sets the job's `exponent` for `type`.
  virtual void fingerprint(FingerprintJob job, DataType type) = 0;
  virtual void measure(const Segments& segments, DataType type, double* sum, Store how) = 0;
  virtual void encode(const Segments& segments, DataType from, Store how,
                      const Encoding& encoding) = 0;
  virtual void measure_exactly(const Segments& segments, ExactSum* exact_sum) = 0;
  virtual void close(ExactSum* exact_sum, double* sum) = 0;
  virtual void decide(const double* sum, double count, double max_norm,
                      const CoefficientTable& coefficients) = 0;
  /// `value` names the kind of tensor. The targets of a `MeanGradientRule` have its wide type.
  virtual void update(const UpdateJob& job, DataType value) = 0;

  /// These are for the communicator to know. A next layout gives a bucket's index other tensors.
  virtual void set_loss_scale(float loss_scale) = 0;
  virtual void end_step(const StepReport& report) = 0;
  virtual void begin_next_layout() = 0;

  /// Collective, between steps. For timing the link.
  virtual void all_reduce_now(std::span<float> data) = 0;

  /// Starts one exchange, and awaits it.
  void run(const Exchange& exchange) {
    start(exchange);
    await_all();
  }
};

}  // namespace ddp::detail
