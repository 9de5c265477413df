#pragma once

#include <atomic>
#include <concepts>
#include <memory>

#include "ddp/detail/text.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// Keeps a second thread out of a communicator, whose calls would otherwise mix their data.
class ExclusiveUse {
 public:
  /// Runs `body`, unless another thread is in a call. Then the job fails.
  void run(Supervisor& supervisor, const Call& call, std::invocable auto body) const {
    supervisor.stall_timer().note_caller();
    if (is_in_use_->exchange(true, std::memory_order_acquire)) {
      supervisor.fail(concat(supervisor.name(), " called ", call,
                             " while another thread was using that communicator; give each thread "
                             "and each closure a communicator of its own"));
    }
    const auto release = [](std::atomic<bool>* flag) {
      flag->store(false, std::memory_order_release);
    };
    const std::unique_ptr<std::atomic<bool>, decltype(release)> held{is_in_use_.get(), release};
    body();
  }

 private:
  std::unique_ptr<std::atomic<bool>> is_in_use_ = std::make_unique<std::atomic<bool>>();
};

}  // namespace ddp::detail
