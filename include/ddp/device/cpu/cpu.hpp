#pragma once

#include <cstddef>
#include <cstring>
#include <exception>
#include <memory>

#include "ddp/device/context.hpp"
#include "ddp/device/cpu/fixed_point.hpp"
#include "ddp/device/cpu/move.hpp"
#include "ddp/device/cpu/norm.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/update.hpp"
#include "ddp/device/cpu/zero.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/ieee_mode.hpp"
#include "ddp/device/memory_space.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/device/stamps.hpp"
#include "ddp/device/worker.hpp"
#include "ddp/error.hpp"

namespace ddp {

/// The host as a device. A communicator for host memory says `using Device = ddp::Cpu;`.
///
/// The compute lane is the calling thread, and the communication lane is a thread of its own. The
/// members are for the trainer: see `detail::Device`.
class Cpu {
 public:
  explicit Cpu(const detail::DeviceContext& context = {})
      : worker_{std::make_unique<detail::Worker>(context.may_overlap)} {
    if (context.compute_stream != nullptr) {
      detail::throw_error("a ddp::Stream needs a communicator for CUDA, such as ddp::Nccl");
    }
  }

  static void prepare(const detail::Workload& /*workload*/) {}

  static detail::MemorySpace space() { return {}; }
  static int gpu_of(const void* /*address*/, bool is_device_span) {
    return is_device_span ? 0 : detail::MemorySpace::host;
  }

  detail::Stamps& stamps() { return *stamps_; }

  void communicate(detail::Worker::Task task) { worker_->submit(task); }
  void await_task(std::size_t number) { worker_->await(number); }

  void await_communication() {
    if (const std::exception_ptr failure = worker_->drain()) std::rethrow_exception(failure);
  }

  void abandon_communication() { worker_->drain(); }

  static void compute_on(CUstream_st* /*stream*/, detail::Worker::Task task) { task(); }

  template <class T>
  static void zero(const detail::Segments& segments) {
    detail::zero_targets(segments, sizeof(T));
  }

  template <class To, class From, detail::Store How>
  static void move(const detail::Segments& segments) {
    detail::move_sources<To, From, How>(segments);
  }

  template <class T>
  static void measure(const detail::Segments& segments, double* sum, detail::Store how) {
    *sum = detail::sum_of_squares<T>(segments) + (how == detail::Store::add ? *sum : 0);
  }

  template <class From, detail::Store How>
  static void encode(const detail::Segments& segments, const detail::Encoding& encoding) {
    detail::encode_sources<From, How>(segments, encoding);
  }

  static void measure_exactly(const detail::Segments& segments, detail::Ledger* ledger) {
    detail::add_squares(segments, *ledger);
  }

  static void close(detail::Ledger* ledger, double* sum) {
    const detail::IeeeMode mode;
    *sum = ledger->close();
  }

  void decide(const double* sum_of_squares, const detail::DecisionInputs& inputs) {
    const detail::IeeeMode mode;
    decision_ = detail::decide(*sum_of_squares, inputs);
  }

  template <class T>
  void set_coefficients(const detail::CoefficientTable& coefficients) {
    coefficients_ = coefficients;
  }

  template <class Rule, class Value, class Grad>
  void update(const detail::UpdateJob& job) {
    detail::UpdateKernel<Rule, Value, Grad> kernel{job, coefficients_, decision_.grad_factor};
    if (decision_.update) detail::run_simd(kernel);
  }

  static void seal() {}
  detail::Decision finish() { return decision_; }

 private:
  std::unique_ptr<detail::Worker> worker_;
  std::unique_ptr<detail::Stamps> stamps_ = std::make_unique<detail::HostStamps>();
  detail::CoefficientTable coefficients_;
  detail::Decision decision_;
};

}  // namespace ddp
