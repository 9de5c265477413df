#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include <cuda_runtime_api.h>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/concept.hpp"
#include "ddp/device/context.hpp"
#include "ddp/device/cuda/gpu_stamps.hpp"
#include "ddp/device/cuda/launchers.hpp"
#include "ddp/device/cuda/memory.hpp"
#include "ddp/device/cuda/runtime.hpp"
#include "ddp/device/cuda/streams.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/ieee_mode.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/norm_order.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/device/stamps.hpp"
#include "ddp/device/worker.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp {

/// The current GPU as a device. A communicator for its memory says `using Device = ddp::Cuda;`.
struct Cuda {};

namespace detail {

/// The lanes are streams. The decision is made and used on the GPU, so the host waits only in
/// `finish`.
template <>
class Driver<Cuda> {
 public:
  explicit Driver(const DeviceContext& context)
      : supervisor_{context.supervisor},
        lanes_{*supervisor_, space_.gpu(), context.compute_stream},
        failure_{supervisor_->abort_state(),
                 [this](std::string_view /*reason*/) { std::atomic_ref{mail().has_failed} = 1; }} {}

  void prepare(const Workload& workload) {
    const auto tiles = static_cast<std::size_t>(divide_up(workload.offsets, norm_tile));
    tiles_ = space_.allocate(tiles * sizeof(double));
    numbers_offset_ = round_up(workload.tensors * sizeof(std::int32_t), Memory::alignment);
    const std::size_t table_bytes = numbers_offset_ + workload.coefficients * sizeof(double);
    table_ = space_.allocate(table_bytes);
    staged_table_ = allocate_pinned(table_bytes);
  }

  [[nodiscard]] MemorySpace space() const { return space_; }
  [[nodiscard]] static Memory allocate_readable(std::size_t bytes) {
    return allocate_pinned(bytes);
  }

  [[nodiscard]] int gpu_of(const void* address, bool /*is_on_gpu*/) const {
    return gpu_holding(address, space_.gpu());
  }

  [[nodiscard]] cudaStream_t communication_stream() const { return lanes_.communication(); }
  Stamps& stamps() { return stamps_; }

  void communicate(Worker::Task task) { lanes_.communicate(task); }
  void await_task(std::size_t number) { lanes_.await_task(number); }
  void await_communication() { lanes_.await_communication(); }
  void abandon_communication() { lanes_.abandon_communication(); }
  void compute_on(cudaStream_t stream, Worker::Task task) { lanes_.compute_on(stream, task); }

  template <class T>
  void zero(const Segments& segments) {
    const NvtxRange range{"ddp::zero"};
    launch_zero<T>(segments, lanes_.compute());
  }

  template <class To, class From, Store How>
  void move(const Segments& segments) {
    const NvtxRange range{"ddp::pack"};
    launch_move<To, From, How>(segments, lanes_.compute());
  }

  template <class T>
  void measure(const Segments& segments, double* sum, Store how) {
    const NvtxRange range{"ddp::norm"};
    launch_measure<T>(segments, tiles_.as<double>().data(), sum, how, lanes_.compute());
  }

  template <class From, Store How>
  void encode(const Segments& segments, const Encoding& encoding) {
    const NvtxRange range{"ddp::pack"};
    launch_encode<From, How>(segments, encoding, lanes_.compute());
  }

  template <class Word>
  void fingerprint(const FingerprintJob& job) {
    launch_fingerprint<Word>(job, lanes_.compute());
  }

  template <class Unused = void>
  void measure_exactly(const Segments& segments, ExactSum* exact_sum) {
    const NvtxRange range{"ddp::norm"};
    launch_measure_exactly<Unused>(segments, exact_sum, lanes_.compute());
  }

  template <class Unused = void>
  void close(ExactSum* exact_sum, double* sum) {
    launch_close<Unused>(exact_sum, sum, lanes_.compute());
  }

  void decide(const double* sum_of_squares, const DecisionInputs& inputs) {
    launch_decide({sum_of_squares, inputs, &mail(), decision(), is_sealed_}, lanes_.compute());
  }

  /// The last step's copy has left the pinned memory, since the host has waited since.
  template <class T>
  void set_coefficients(const CoefficientTable& table) {
    const IeeeMode mode;
    const std::span<std::byte> staged =
        staged_table_.as<std::byte>().first(numbers_offset_ + table.numbers.size() * sizeof(T));
    copy_bytes(std::as_bytes(table.groups), staged.data());
    const std::span<T> numbers = view_as<T>(staged.subspan(numbers_offset_));
    for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<T>(table.numbers[i]);
    check_cuda(cudaMemcpyAsync(table_.as<std::byte>().data(), staged.data(), staged.size(),
                               cudaMemcpyHostToDevice, lanes_.compute()),
               "copy the optimizer's coefficients");
  }

  template <class Rule, class Value, class Grad>
  void update(const UpdateJob& job) {
    const NvtxRange range{"ddp::update"};
    launch_update<Rule, Value, Grad>({job, table_.as<std::byte>().data() + numbers_offset_,
                                      table_.as<std::int32_t>().data(), decision()},
                                     lanes_.compute());
  }

  void seal() { is_sealed_ = true; }

  Decision finish() {
    if (std::exchange(is_sealed_, false)) {
      lanes_.finish_own_work();
      return mail().decision;
    }
    lanes_.finish();
    failure_.catch_up();  // The GPU may have skipped the update because of a failure.
    supervisor_->throw_if_failed();
    return mail().decision;
  }

 private:
  [[nodiscard]] StepMail& mail() const { return mail_.as<StepMail>().front(); }
  [[nodiscard]] Decision* decision() const { return decision_.as<Decision>().data(); }

  Supervisor* supervisor_;
  MemorySpace space_ = gpu_space(current_gpu());
  Memory mail_ = allocate_pinned(sizeof(StepMail));
  Memory decision_ = space_.allocate(sizeof(Decision));
  Memory tiles_;
  Memory table_;  // The groups, and then the numbers, so that one copy brings both.
  Memory staged_table_;
  std::size_t numbers_offset_ = 0;
  Lanes lanes_;
  GpuStamps stamps_{lanes_};
  AbortState::Subscription failure_;
  bool is_sealed_ = false;
};

}  // namespace detail
}  // namespace ddp
