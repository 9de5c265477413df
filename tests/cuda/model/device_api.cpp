// libcudart's calls on devices, streams and events. A call that the model lacks fails to link.
#include <chrono>
#include <memory>

#include <cuda_runtime_api.h>

#include "tests/cuda/model/control.hpp"
#include "tests/cuda/model/fault.hpp"
#include "tests/cuda/model/machine.hpp"

using cuda_model::Machine;

// NOLINTBEGIN(readability-identifier-naming, *-declaration-parameter-name): CUDA's names.

struct CUevent_st {
  int gpu = Machine::current_gpu();
  cuda_model::VectorClock point;  // Empty, and so reached, until it is recorded.
  /// When it was reached. Null for an event without timing.
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
    case cudaErrorNoDevice:
      return "cudaErrorNoDevice";
    case cudaErrorInitializationError:
      return "cudaErrorInitializationError";
    case cudaErrorMemoryAllocation:
      return "cudaErrorMemoryAllocation";
    default:
      return "another error";
  }
}

const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  if (Machine::was_inherited()) return cudaErrorInitializationError;
  *count = Machine::Lock {
  } -> gpus;
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= Machine::Lock {} -> gpus) return cudaErrorInvalidDevice;
  const Machine::Lock machine;
  ++machine->selections;
  Machine::current_gpu() = gpu;
  return cudaSuccess;
}

int cuda_model::device_selections() {
  const Machine::Lock machine;
  return machine->selections;
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = Machine::current_gpu();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  *properties = {};
  properties->uuid.bytes[0] = static_cast<char>(gpu + Machine::Lock {} -> first_gpu);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Machine::Lock machine;
  machine.wait_for(machine->streams.mark_gpu(Machine::current_gpu()));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  *stream = &Machine::Lock {
  } -> streams.open({.gpu = Machine::current_gpu(),
                     .is_blocking = (flags & cudaStreamNonBlocking) == 0,
                     .is_urgent = priority < 0});
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = Machine::Lock {
  } -> stream(stream).kind.is_urgent ? -5 : 0;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  if (stream == nullptr) cuda_model::fault("the default stream was destroyed");
  Machine::Lock {
  } -> streams.resolve(stream, 0).is_open = false;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Machine::Lock machine;
  machine.wait_for(machine->streams.mark(machine->stream(stream)));
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  Machine::Lock {
  } -> stream(stream).clock.join(event->point);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  ++Machine::Lock {
  } -> events;
  *event = new CUevent_st;
  if ((flags & cudaEventDisableTiming) == 0)
    (*event)->time = std::make_shared<std::chrono::steady_clock::time_point>();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  --Machine::Lock {
  } -> events;
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Machine::Lock machine;
  if (event->gpu != Machine::current_gpu())
    cuda_model::fault("an event of another GPU was recorded");
  if (event->time) {
    machine->enqueue(stream,
                     {"a timed event", [time = event->time](const cuda_model::Actor& /*actor*/) {
                        *time = std::chrono::steady_clock::now();
                      }});
  }
  event->point = machine->streams.mark(machine->stream(stream));
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Machine::Lock machine;
  Machine::note_wait();
  if (machine->streams.observe(event->point)) return cudaSuccess;
  machine->streams.step();
  return cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Machine::Lock machine;
  if (!start->time || !end->time) return cudaErrorInvalidResourceHandle;
  if (!machine->streams.observe(start->point) || !machine->streams.observe(end->point))
    return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>{*end->time - *start->time}.count();
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Machine::Lock{}.wait_for(event->point);
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming, *-declaration-parameter-name)
