#pragma once

#include <cstddef>
#include <cstring>
#include <exception>
#include <memory>
#include <span>

#include "ddp/detail/bytes.hpp"
#include "ddp/device/cpu/norm.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/simd/ieee_mode.hpp"
#include "ddp/device/cpu/update.hpp"
#include "ddp/device/cpu/worker.hpp"
#include "ddp/device/cpu/zero.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"

namespace ddp {

/// The host as a device. A communicator for host memory says `using Device = ddp::Cpu;`.
///
/// The compute lane is the calling thread, and the communication lane is a thread of its own. The
/// members are for the trainer: see `detail::Device`.
class Cpu {
 public:
  static Memory allocate(std::size_t bytes) { return detail::allocate_on_host(bytes); }
  static void copy(std::span<const std::byte> from, void* to) { detail::copy_bytes(from, to); }

  void communicate(detail::Worker::Task task, std::size_t argument) {
    worker_->submit(task, argument);
  }

  void await_communication() {
    if (const std::exception_ptr failure = worker_->drain()) std::rethrow_exception(failure);
  }

  void abandon_communication() { worker_->drain(); }

  template <class T>
  static void zero(const detail::Segments& segments) {
    detail::zero_targets(segments, sizeof(T));
  }

  template <class T>
  static void assign(const detail::Segments& segments) {
    for (const detail::Segment& segment : segments) {
      std::memcpy(segment.target, segment.source,
                  static_cast<std::size_t>(segment.size) * sizeof(T));
    }
  }

  template <class T>
  static void measure(const detail::Segments& segments, double* sum) {
    *sum = detail::sum_of_squares<T>(segments);
  }

  void decide(const double* sum_of_squares, const detail::DecisionInputs& inputs) {
    const detail::IeeeMode mode;
    decision_ = detail::decide(*sum_of_squares, inputs);
  }

  template <class Rule, class T>
  void update(const detail::UpdateJob<T>& job) {
    detail::UpdateKernel<Rule, T> kernel{job, decision_.grad_factor};
    if (decision_.update) detail::run_simd(kernel);
  }

  detail::Decision finish() { return decision_; }

 private:
  std::unique_ptr<detail::Worker> worker_ = std::make_unique<detail::Worker>();
  detail::Decision decision_;
};

}  // namespace ddp
