#include "tests/cuda/model/machine.hpp"

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "ddp/detail/clock.hpp"

#include "tests/cuda/model/control.hpp"
#include "tests/cuda/model/fault.hpp"

namespace cuda_model {

std::string setting(const char* name, const char* fallback) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : fallback;
}

Machine::Machine()
    : gpus{std::stoi(setting("CUDA_MODEL_GPUS", "8"))},
      first_gpu{std::stoi(setting("CUDA_MODEL_FIRST_GPU", "0"))},
      streams{setting("CUDA_MODEL_SCHEDULE", "1")},
      process_{::getpid()} {
  std::thread{[this] { run_when_idle(); }}.detach();
}

Machine& Machine::instance() {
  static Machine& machine =
      *new Machine;  // NOLINT(*-non-const-global-variables): its thread never ends.
  return machine;
}

bool Machine::was_inherited() { return instance().process_ != ::getpid(); }

int& Machine::current_gpu() {
  thread_local int gpu = 0;
  return gpu;
}

bool& Machine::is_waiting() {
  thread_local bool waiting = false;
  return waiting;
}

void Machine::note_wait() {
  if (!std::exchange(is_waiting(), true)) ++counts().host_waits;
}

CUstream_st& Machine::stream(CUstream_st* handle) {
  CUstream_st& found = streams.resolve(handle, current_gpu());
  if (found.kind.gpu != current_gpu()) {
    fault("a stream of GPU ", found.kind.gpu, " was used while GPU ", current_gpu(), " is current");
  }
  return found;
}

void Machine::enqueue(CUstream_st* handle, Task task) {
  is_waiting() = false;
  streams.enqueue(stream(handle), std::move(task));
}

void Machine::run_when_idle() {
  for (std::uint64_t seen = 0;;) {
    std::this_thread::sleep_for(std::chrono::milliseconds{5});
    const std::lock_guard lock{mutex_};
    if (std::exchange(seen, streams.enqueued()) != streams.enqueued()) continue;
    while (streams.step()) {
    }
  }
}

Machine::Lock::Lock() : machine_{&instance()}, lock_{machine_->mutex_} {}

void Machine::Lock::wait_until(const std::function<bool()>& is_over) {
  constexpr std::chrono::seconds patience{30};
  note_wait();
  for (ddp::detail::Stopwatch idle; !is_over();) {
    if (machine_->streams.step()) {
      idle = {};
      continue;
    }
    if (idle.elapsed() > patience)
      fault("deadlock: the host is blocked behind work that cannot run");
    lock_.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds{20});
    lock_.lock();
  }
}

void Machine::Lock::wait_for(const VectorClock& point) {
  wait_until([this, point] { return machine_->streams.observe(point); });
}

Counts& counts() {
  thread_local Counts own;
  return own;
}

int live_objects() {
  const Machine::Lock machine;
  return static_cast<int>(machine->memory.blocks() + machine->streams.open_by_programs()) +
         machine->events + machine->communicators;
}

void stall(cudaStream_t stream, std::function<bool()> is_stuck) {
  Machine::Lock {
  } -> enqueue(stream, {"a stall", {}, [is_stuck = std::move(is_stuck)] { return !is_stuck(); }});
}

}  // namespace cuda_model
