#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <memory>
#include <span>

#include "ddp/detail/bytes.hpp"
#include "ddp/device/arena_view.hpp"
#include "ddp/device/cpu/norm.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/simd/ieee_mode.hpp"
#include "ddp/device/cpu/update.hpp"
#include "ddp/device/cpu/worker.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/rule.hpp"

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
  static void zero(const detail::ArenaView<T>& arena) {
    for (const detail::Segment<T>& segment : arena.segments) {
      if (segment.model_grad != nullptr) {
        std::fill_n(segment.model_grad, segment.size, T{});
      } else {
        std::fill_n(arena.gradients + segment.offset, segment.padded_size(), T{});
      }
    }
  }

  template <class T>
  static void pack(const detail::ArenaView<T>& arena) {
    for (const detail::Segment<T>& segment : arena.segments) {
      if (segment.model_grad == nullptr) continue;
      T* padding = std::copy_n(segment.model_grad, segment.size, arena.gradients + segment.offset);
      std::fill_n(padding, segment.padded_size() - segment.size, T{});
    }
  }

  template <class T>
  void measure(std::span<const T> gradients) {
    sum_of_squares_ = detail::sum_of_squares(gradients);
  }

  template <class Rule, class T>
  void update(const detail::UpdateJob<T>& job) {
    const detail::IeeeMode mode;
    decision_ = detail::decide(sum_of_squares_, job.decision);
    detail::UpdateKernel<Rule, T> kernel{job, decision_.grad_factor};
    if (decision_.update) detail::run_simd(kernel);
  }

  detail::Decision finish() { return decision_; }

 private:
  std::unique_ptr<detail::Worker> worker_ = std::make_unique<detail::Worker>();
  double sum_of_squares_ = 0;
  detail::Decision decision_;
};

}  // namespace ddp
