#pragma once

#include <cstddef>
#include <cstring>
#include <exception>
#include <memory>

#include "ddp/device/concept.hpp"
#include "ddp/device/context.hpp"
#include "ddp/device/cpu/fingerprint.hpp"
#include "ddp/device/cpu/fixed_point.hpp"
#include "ddp/device/cpu/move.hpp"
#include "ddp/device/cpu/norm.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/streaming.hpp"
#include "ddp/device/cpu/update.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/ieee_mode.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/device/stamps.hpp"
#include "ddp/device/worker.hpp"
#include "ddp/error.hpp"

namespace ddp {

/// The host as a device. A communicator for host memory says `using Device = ddp::Cpu;`.
struct Cpu {};

namespace detail {

/// The compute lane is the calling thread, and the communication lane is a thread of its own.
template <>
class Driver<Cpu> {
 public:
  explicit Driver(const DeviceContext& context = {})
      : worker_{std::make_unique<Worker>(context.may_overlap)} {
    if (context.compute_stream != nullptr) {
      throw_error("a ddp::Stream needs a communicator for CUDA, such as ddp::Nccl");
    }
  }

  static void prepare(const Workload& /*workload*/) {}

  static MemorySpace space() { return {}; }
  static Memory allocate_readable(std::size_t bytes) { return allocate_on_host(bytes); }
  static int gpu_of(const void* /*address*/, bool is_on_gpu) {
    return is_on_gpu ? 0 : MemorySpace::host;
  }

  Stamps& stamps() { return *stamps_; }

  void communicate(Worker::Task task) { worker_->submit(task); }
  void await_task(std::size_t number) { worker_->await(number); }

  void await_communication() {
    if (const std::exception_ptr failure = worker_->drain()) std::rethrow_exception(failure);
  }

  void abandon_communication() { worker_->drain(); }

  static void compute_on(CUstream_st* /*stream*/, Worker::Task task) { task(); }

  template <class T>
  static void zero(const Segments& segments) {
    zero_targets(segments, sizeof(T));
  }

  template <class To, class From, Store How>
  static void move(const Segments& segments) {
    move_sources<To, From, How>(segments);
  }

  template <class T>
  static void measure(const Segments& segments, double* sum, Store how) {
    *sum = sum_of_squares<T>(segments) + (how == Store::add ? *sum : 0);
  }

  template <class From, Store How>
  static void encode(const Segments& segments, const Encoding& encoding) {
    encode_sources<From, How>(segments, encoding);
  }

  template <class Word>
  static void fingerprint(const FingerprintJob& job) {
    add_fingerprint<Word>(job);
  }

  static void measure_exactly(const Segments& segments, ExactSum* exact_sum) {
    add_squares(segments, *exact_sum);
  }

  static void close(ExactSum* exact_sum, double* sum) {
    const IeeeMode mode;
    *sum = exact_sum->close();
  }

  void decide(const double* sum_of_squares, const DecisionInputs& inputs) {
    const IeeeMode mode;
    decision_ = detail::decide(*sum_of_squares, inputs);
  }

  template <class T>
  void set_coefficients(const CoefficientTable& coefficients) {
    coefficients_ = coefficients;
  }

  template <class Rule, class Value, class Grad>
  void update(const UpdateJob& job) {
    UpdateKernel<Rule, Value, Grad> kernel{job, coefficients_, decision_.grad_factor};
    if (decision_.update) run_simd(kernel);
  }

  static void seal() {}
  Decision finish() { return decision_; }

 private:
  std::unique_ptr<Worker> worker_;
  std::unique_ptr<Stamps> stamps_ = std::make_unique<HostStamps>();
  CoefficientTable coefficients_;
  Decision decision_;
};

}  // namespace detail
}  // namespace ddp
