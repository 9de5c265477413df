#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <thread>
#include <utility>

#include "ddp/detail/posix/child_process.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/transport/vendor_support.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/wait.hpp"

namespace ddp::detail {

DDP_DECL void pause_thread(Seconds time) { std::this_thread::sleep_for(time); }

DDP_DECL void wait_for_library(Supervisor& supervisor, FunctionRef<bool()> is_done) {
  const Stopwatch watch;
  for (Wait wait = Wait::for_library(supervisor); !is_done();) {
    // The pause is short while data may be moving, and grows when a peer is plainly busy.
    if (wait.should_sleep()) pause_thread(std::min(watch.elapsed() / 10'000, Seconds{0.001}));
  }
}

DDP_DECL void call_at_clean_exit(void (*function)()) {
  const auto handler = [](int status, void* argument) {
    if (status == 0) reinterpret_cast<void (*)()>(argument)();
  };
  ::on_exit(handler, reinterpret_cast<void*>(function));
}

/// Makes `exit` wait until `ended` is set, since the exit handlers of NCCL and CUDA must not run
/// while a thread is inside them. Handlers run in reverse order, so this one comes before theirs.
/// If the wait times out, the process ends with its status, but without the remaining handlers.
inline void delay_exit_until(std::shared_ptr<const Event> ended) {
  using Argument = std::shared_ptr<const Event>;
  const auto handler = [](int status, void* argument) {
    const std::unique_ptr<Argument> event{static_cast<Argument*>(argument)};
    if ((*event)->wait(std::chrono::seconds{5})) return;
    flush_output();
    ::_exit(status);
  };
  ::on_exit(handler, new Argument{std::move(ended)});
}

DDP_DECL bool run_with_time_limit(const char* thread_name, Seconds limit,
                                  const std::function<void()>& task) {
  std::shared_ptr<Event> ended;
  std::thread thread;
  try {
    ended = std::make_shared<Event>();
    thread = start_helper_thread(thread_name, [task, ended] {
      task();
      ended->set();
    });
  } catch (...) {
    return false;
  }
  if (ended->wait(limit)) {
    thread.join();
  } else {
    thread.detach();
    delay_exit_until(std::move(ended));
  }
  return true;
}

struct MonitorThread::State {
  Event stop;
  std::thread thread;
};

DDP_DECL MonitorThread::MonitorThread(const char* name, Supervisor& supervisor, Seconds period,
                                      std::function<void()> check, std::function<void()> on_failure)
    : state_{std::make_unique<State>()} {
  state_->thread =
      start_helper_thread(name, [&supervisor, &stop = state_->stop, period,
                                 check = std::move(check), on_failure = std::move(on_failure)] {
        std::array conditions{stop.is_set(), supervisor.abort_state().aborted_event()};
        try {
          for (; conditions.front().revents == 0; sleep_until_any(conditions, period)) check();
        } catch (...) {
          supervisor.report(describe_current_exception(supervisor.name()));
          on_failure();
        }
      });
}

DDP_DECL MonitorThread::~MonitorThread() {
  state_->stop.set();
  state_->thread.join();
}

}  // namespace ddp::detail
