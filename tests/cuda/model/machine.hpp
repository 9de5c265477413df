#pragma once

#include <sys/types.h>

#include <functional>
#include <mutex>
#include <string>

#include "tests/cuda/model/memory.hpp"
#include "tests/cuda/model/streams.hpp"
#include "tests/cuda/model/vector_clock.hpp"

namespace cuda_model {

/// The GPUs of this process. Tasks run when the host waits or polls. So that they also run while
/// the host is busy elsewhere, a thread takes over whenever nothing new has come for a while.
class Machine {
 public:
  /// Exclusive use of the machine, which is made at the first use.
  class Lock {
   public:
    Lock();
    Machine* operator->() const { return machine_; }

    /// Runs tasks until `is_over()`, and lets other threads in while none can run.
    void wait_until(const std::function<bool()>& is_over);
    void wait_for(const VectorClock& point);

   private:
    Machine* machine_;
    std::unique_lock<std::mutex> lock_;
  };

  /// Like CUDA, it is of no use in a process that was forked after its first use.
  static bool was_inherited();

  /// The calling thread's.
  static int& current_gpu();

  /// Faults if the stream belongs to another GPU than the current one.
  CUstream_st& stream(CUstream_st* handle);

  void enqueue(CUstream_st* handle, Task task);

  /// For `Counts::host_waits`.
  static void note_wait();

  int gpus;
  /// Which of the whole machine's GPUs is this process's GPU 0.
  int first_gpu;
  AddressSpace memory;
  Streams streams;
  int events = 0;
  int selections = 0;
  int communicators = 0;

 private:
  Machine();
  static Machine& instance();
  static bool& is_waiting();
  [[noreturn]] void run_when_idle();

  pid_t process_;
  std::mutex mutex_;
};

/// An environment variable.
std::string setting(const char* name, const char* fallback);

}  // namespace cuda_model
