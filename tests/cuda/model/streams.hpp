#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <random>
#include <string>
#include <string_view>
#include <utility>

#include "tests/cuda/model/vector_clock.hpp"

namespace cuda_model {

struct Task {
  std::string name;
  std::function<void(const Actor&)> run{};
  /// A condition beyond the order of the streams, such as a peer's arrival.
  std::function<bool()> is_ready{};
};

struct StreamKind {
  int gpu = 0;
  /// Whether it is ordered with the GPU's default stream.
  bool is_blocking = true;
  bool is_urgent = false;
  bool is_default = false;
};

}  // namespace cuda_model

struct CUstream_st {  // NOLINT(readability-identifier-naming): CUDA's name.
  cuda_model::StreamKind kind;
  bool is_open = false;
  /// What its next task comes after.
  cuda_model::VectorClock clock;
  std::deque<std::pair<cuda_model::Task, cuda_model::Actor>> queue;
};

namespace cuda_model {

/// All streams. A task runs only when `step` picks it, and the schedule picks any order that CUDA
/// would allow, the most awkward ones too.
class Streams {
 public:
  /// Takes the value of `CUDA_MODEL_SCHEDULE`.
  explicit Streams(std::string_view schedule);

  CUstream_st& open(const StreamKind& kind);
  /// A stream that is closed still runs what it holds.
  [[nodiscard]] std::size_t open_by_programs() const;
  /// Null stands for the default stream of `gpu`.
  CUstream_st& resolve(CUstream_st* handle, int gpu);

  void enqueue(CUstream_st& stream, Task task);
  /// The point after all that the stream has been given, for an event or a wait.
  const VectorClock& mark(CUstream_st& stream);
  [[nodiscard]] VectorClock mark_gpu(int gpu) const;

  /// If the point is reached, the host knows so from then on, and later tasks come after it.
  bool observe(const VectorClock& point);

  /// Runs one task. False if none can run.
  bool step();

  /// Whether a kernel's blocks and warps should run from last to first.
  bool reverses_warps();

  [[nodiscard]] std::uint64_t enqueued() const { return enqueued_; }

 private:
  enum class Schedule : std::uint8_t { eager, compute_first, communication_first, random };

  Schedule schedule_ = Schedule::random;
  std::minstd_rand random_;
  std::array<CUstream_st, VectorClock::max_streams> streams_;
  VectorClock done_;
  VectorClock host_;
  std::uint64_t enqueued_ = 0;
};

}  // namespace cuda_model
