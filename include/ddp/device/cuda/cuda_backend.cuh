#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <cuda_runtime_api.h>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/device/cuda/kernels/launch.cuh"
#include "ddp/device/cuda/memory.hpp"
#include "ddp/device/cuda/nvtx_range.hpp"
#include "ddp/device/cuda/runtime.hpp"
#include "ddp/device/cuda/streams.hpp"
#include "ddp/device/ieee_mode.hpp"
#include "ddp/device/norm_order.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// The decision to update is made and used on the GPU, so the host waits only in `synchronize`.
class CudaBackend : public Backend {
 public:
  explicit CudaBackend(const DeviceContext& context)
      : supervisor_{context.supervisor},
        streams_{*supervisor_, space_.gpu(), context.compute_stream},
        failure_{supervisor_->abort_state(), [this](std::string_view /*reason*/) {
                   std::atomic_ref{status().has_failed} = 1;
                 }} {}

  void prepare(const Workload& workload) final {
    const auto tiles = static_cast<std::size_t>(divide_up(workload.offsets, norm_tile));
    tiles_ = space_.allocate(tiles * sizeof(double));
    numbers_offset_ = round_up(workload.tensors * sizeof(std::int32_t), Memory::alignment);
    const std::size_t table_bytes = numbers_offset_ + workload.coefficients * sizeof(double);
    table_ = space_.allocate(table_bytes);
    staged_table_ = allocate_pinned(table_bytes);
  }
  [[nodiscard]] MemorySpace space() const final { return space_; }
  Memory allocate_readable(std::size_t bytes) final { return allocate_pinned(bytes); }
  [[nodiscard]] int gpu_of(const void* address, bool /*is_on_gpu*/) const final {
    return gpu_holding(address, space_.gpu());
  }

  [[nodiscard]] cudaStream_t stream(StreamKind kind) const final {
    return kind == StreamKind::compute ? streams_.compute() : streams_.communication();
  }
  void communicate(Worker::Task task) final { streams_.communicate(task); }
  void await_task(std::size_t number) final { streams_.await_task(number); }
  void await_communication() final { streams_.await_communication(); }
  void abandon_communication() final { streams_.abandon_communication(); }
  void compute_on(cudaStream_t other, Worker::Task task) final { streams_.compute_on(other, task); }
  void copy_now(std::span<const std::byte> from, void* to) final { streams_.copy_now(from, to); }
  void ignore_failures() final { ignores_failures_ = true; }

  Decision synchronize() final {
    if (std::exchange(ignores_failures_, false)) {
      streams_.synchronize_compute();
      return status().decision;
    }
    streams_.synchronize();
    failure_.catch_up();  // The GPU may have skipped the update because of a failure.
    supervisor_->throw_if_failed();
    return status().decision;
  }

  /// Records a CUDA event, which tells when the GPU did the work and not when it was launched.
  void record_time(StreamKind kind) final {
    use_gpu(space_.gpu());
    if (recorded_ == events_.size()) events_.emplace_back(cudaEventDefault);
    events_[recorded_++].record(stream(kind));
  }

  /// One more event, which an idle GPU reaches at once, ties the GPU's clock to the host's.
  std::vector<Clock::time_point> take_times() final {
    record_time(StreamKind::compute);
    streams_.synchronize_compute();
    const Clock::time_point now = Clock::now();
    std::vector<Clock::time_point> times(std::exchange(recorded_, 0) - 1);
    for (std::size_t i = 0; i < times.size(); ++i)
      times[i] = now - std::chrono::round<Clock::duration>(events_[times.size()].since(events_[i]));
    return times;
  }

  void add_tiles(std::span<const double> tile_sums, double* sum, Store how) final {
    const NvtxRange range{"ddp::norm"};
    launch_add_tiles(tile_sums.data(), std::ssize(tile_sums), sum, how, streams_.compute());
  }

  void update(UpdateFunction kernel, const UpdateJob& job) final {
    const NvtxRange range{"ddp::update"};
    kernel({job, table_.as<std::byte>().data() + numbers_offset_, table_.as<std::int32_t>().data(),
            decision()},
           streams_.compute());
  }

 protected:
  template <class T>
  void run_zero(const Segments& segments) {
    const NvtxRange range{"ddp::zero"};
    launch_zero<T>(segments, streams_.compute());
  }

  template <class To, class From, Store How>
  void run_move(const Segments& segments, StreamKind on = StreamKind::compute) {
    const NvtxRange range{"ddp::pack"};
    launch_move<To, From, How>(segments, stream(on));
  }

  template <class Word>
  void run_fingerprint(const FingerprintJob& job) {
    launch_fingerprint<Word>(job, streams_.compute());
  }

  template <class T>
  void run_sum_squares(const Segments& segments, double* sum, Store how) {
    const NvtxRange range{"ddp::norm"};
    launch_measure<T>(segments, tiles_.as<double>().data(), sum, how, streams_.compute());
  }

  template <class T>
  void run_square_tiles(const Segments& segments, double* tile_sums, StreamKind on) {
    const NvtxRange range{"ddp::norm"};
    launch_square_tiles<T>(segments, tile_sums, stream(on));
  }

  template <class From, Store How>
  void run_encode(const Segments& segments, const Encoding& encoding) {
    const NvtxRange range{"ddp::pack"};
    launch_encode<From, How>(segments, encoding, streams_.compute());
  }

  // These two are templates so that only a program with `Reproducible` gets their kernels.
  template <class Unused = void>
  void run_sum_squares_exactly(const Segments& segments, ExactSum* exact_sum) {
    const NvtxRange range{"ddp::norm"};
    launch_measure_exactly<Unused>(segments, exact_sum, streams_.compute());
  }

  template <class Unused = void>
  void run_close(ExactSum* exact_sum, double* sum) {
    launch_close<Unused>(exact_sum, sum, streams_.compute());
  }

  /// `T` is the type in which the update computes.
  template <class T>
  void run_decide(const double* sum, const DecisionInputs& inputs, const CoefficientTable& table) {
    launch_decide({sum, inputs, &status(), decision(), ignores_failures_}, streams_.compute());
    // The pinned memory is free again, since the host has synchronized after the last step's copy.
    const IeeeMode mode;
    const std::span<std::byte> staged =
        staged_table_.as<std::byte>().first(numbers_offset_ + table.numbers.size() * sizeof(T));
    copy_bytes(std::as_bytes(table.rows), staged.data());
    const std::span<T> numbers = view_as<T>(staged.subspan(numbers_offset_));
    for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<T>(table.numbers[i]);
    check_cuda(cudaMemcpyAsync(table_.as<std::byte>().data(), staged.data(), staged.size(),
                               cudaMemcpyHostToDevice, streams_.compute()),
               "copy the optimizer's coefficients");
  }

 private:
  [[nodiscard]] StepStatus& status() const { return status_.as<StepStatus>().front(); }
  [[nodiscard]] Decision* decision() const { return decision_.as<Decision>().data(); }

  Supervisor* supervisor_;
  MemorySpace space_ = gpu_space(current_gpu());
  Memory status_ = allocate_pinned(sizeof(StepStatus));
  Memory decision_ = space_.allocate(sizeof(Decision));
  Memory tiles_;
  Memory table_;  // It holds the rows and then the numbers, so that one copy brings both.
  Memory staged_table_;
  std::size_t numbers_offset_ = 0;
  StreamPair streams_;
  std::vector<GpuEvent> events_;
  std::size_t recorded_ = 0;
  AbortState::Subscription failure_;
  bool ignores_failures_ = false;
};

}  // namespace ddp::detail
