#pragma once

#include <cstddef>
#include <exception>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/device/cpu/fingerprint.hpp"
#include "ddp/device/cpu/fixed_point.hpp"
#include "ddp/device/cpu/move.hpp"
#include "ddp/device/cpu/norm.hpp"
#include "ddp/device/cpu/streaming.hpp"
#include "ddp/device/ieee_mode.hpp"
#include "ddp/device/worker.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// The compute stream is the calling thread, and the communication stream is a worker thread.
class CpuBackend : public Backend {
 public:
  explicit CpuBackend(const DeviceContext& context) : worker_{context.may_overlap} {
    if (context.compute_stream != nullptr)
      throw_error("a ddp::Stream needs a communicator for CUDA, such as ddp::Nccl");
  }

  void prepare(const Workload& /*workload*/) final {}
  [[nodiscard]] MemorySpace space() const final { return {}; }
  Memory allocate_readable(std::size_t bytes) final { return allocate_on_host(bytes); }
  [[nodiscard]] int gpu_of(const void* /*address*/, bool is_on_gpu) const final {
    return is_on_gpu ? 0 : MemorySpace::host;
  }

  [[nodiscard]] CUstream_st* stream(StreamKind /*kind*/) const final { return nullptr; }
  void communicate(Worker::Task task) final { worker_.submit(task); }
  void await_task(std::size_t number) final { worker_.await(number); }
  void await_communication() final {
    if (const std::exception_ptr failure = worker_.drain()) std::rethrow_exception(failure);
  }
  void abandon_communication() final { worker_.drain(); }
  void compute_on(CUstream_st* /*stream*/, Worker::Task task) final { task(); }
  void copy_now(std::span<const std::byte> from, void* to) final { copy_bytes(from, to); }
  void ignore_failures() final {}
  Decision synchronize() final { return decision_; }

  void record_time(StreamKind /*kind*/) final { times_.push_back(Clock::now()); }
  std::vector<Clock::time_point> take_times() final { return std::exchange(times_, {}); }

  void add_tiles(std::span<const double> tile_sums, double* sum, Store how) final {
    const IeeeMode mode;
    TileTotal total;
    for (std::size_t tile = 0; const double term : tile_sums) total.add(tile++, term);
    *sum = opaque(total.fold()) + (how == Store::add ? *sum : 0);
  }

  void update(UpdateFunction kernel, const UpdateJob& job) final {
    kernel({job, coefficients_.numbers.data(), coefficients_.rows.data(), &decision_}, nullptr);
  }

 protected:
  template <class T>
  static void run_zero(const Segments& segments) {
    zero_targets(segments, sizeof(T));
  }

  template <class To, class From, Store How>
  static void run_move(const Segments& segments, StreamKind /*on*/ = StreamKind::compute) {
    move_sources<To, From, How>(segments);
  }

  template <class Word>
  static void run_fingerprint(const FingerprintJob& job) {
    add_fingerprint<Word>(job);
  }

  template <class T>
  static void run_sum_squares(const Segments& segments, double* sum, Store how) {
    *sum = sum_of_squares<T>(segments) + (how == Store::add ? *sum : 0);
  }

  template <class T>
  static void run_square_tiles(const Segments& segments, double* tile_sums, StreamKind /*on*/) {
    detail::square_tiles<T>(segments, tile_sums);
  }

  template <class From, Store How>
  static void run_encode(const Segments& segments, const Encoding& encoding) {
    encode_sources<From, How>(segments, encoding);
  }

  static void run_sum_squares_exactly(const Segments& segments, ExactSum* exact_sum) {
    add_squares(segments, *exact_sum);
  }

  static void run_close(ExactSum* exact_sum, double* sum) {
    const IeeeMode mode;
    *sum = exact_sum->close();
  }

  template <class T>
  void run_decide(const double* sum, const DecisionInputs& inputs, const CoefficientTable& table) {
    const IeeeMode mode;
    decision_ = detail::decide(*sum, inputs);
    coefficients_ = table;
  }

 private:
  std::vector<Clock::time_point> times_;
  CoefficientTable coefficients_;
  Decision decision_;
  Worker worker_;
};

}  // namespace ddp::detail
