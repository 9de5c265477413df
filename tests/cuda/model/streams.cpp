#include "tests/cuda/model/streams.hpp"

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

#include "tests/cuda/model/fault.hpp"

namespace cuda_model {

Streams::Streams(std::string_view schedule) {
  if (schedule == "eager") {
    schedule_ = Schedule::eager;
  } else if (schedule == "compute_first") {
    schedule_ = Schedule::compute_first;
  } else if (schedule == "communication_first") {
    schedule_ = Schedule::communication_first;
  } else if (!schedule.empty() &&
             schedule.find_first_not_of("0123456789") == std::string_view::npos) {
    random_.seed(std::stoul(std::string{schedule}));
  } else {
    fault("there is no schedule '", schedule, "'");
  }
}

CUstream_st& Streams::open(const StreamKind& kind) {
  for (std::size_t i = 0; i < streams_.size(); ++i) {
    CUstream_st& stream = streams_[i];
    if (stream.is_open || !stream.queue.empty()) continue;
    stream = {kind, true, {}, {}};
    stream.clock.ticks[i] = done_.ticks[i];  // It counts on from the slot's last stream.
    return stream;
  }
  fault("more than ", streams_.size(), " streams exist");
}

std::size_t Streams::open_by_programs() const {
  return static_cast<std::size_t>(std::ranges::count_if(streams_, [](const CUstream_st& stream) {
    return stream.is_open && !stream.kind.is_default;
  }));
}

CUstream_st& Streams::resolve(CUstream_st* handle, int gpu) {
  for (CUstream_st& stream : streams_) {
    const bool is_its_default = stream.kind.is_default && stream.kind.gpu == gpu;
    if (stream.is_open && (handle == nullptr ? is_its_default : handle == &stream)) return stream;
  }
  if (handle != nullptr) fault("a stream was used that does not exist");
  return open({.gpu = gpu, .is_default = true});
}

void Streams::enqueue(CUstream_st& stream, Task task) {
  const auto slot = static_cast<std::size_t>(&stream - streams_.data());
  Actor actor{task.name, stream.kind.gpu, slot, mark(stream)};
  stream.queue.emplace_back(std::move(task), std::move(actor));
  ++stream.clock.ticks[slot];
  ++enqueued_;
  while (schedule_ == Schedule::eager && step()) {
  }
}

const VectorClock& Streams::mark(CUstream_st& stream) {
  stream.clock.join(host_);
  for (const CUstream_st& other : streams_) {
    const StreamKind& a = stream.kind;
    const StreamKind& b = other.kind;
    if (a.gpu == b.gpu && a.is_blocking && b.is_blocking && a.is_default != b.is_default) {
      stream.clock.join(other.clock);
    }
  }
  return stream.clock;
}

VectorClock Streams::mark_gpu(int gpu) const {
  VectorClock all;
  for (const CUstream_st& stream : streams_) {
    if (stream.kind.gpu == gpu) all.join(stream.clock);
  }
  return all;
}

bool Streams::observe(const VectorClock& point) {
  if (!done_.covers(point)) return false;
  host_.join(point);
  return true;
}

bool Streams::step() {
  CUstream_st* chosen = nullptr;
  unsigned candidates = 0;
  for (CUstream_st& stream : streams_) {
    if (stream.queue.empty()) continue;
    const auto& [task, actor] = stream.queue.front();
    if (!done_.covers(actor.after) || (task.is_ready && !task.is_ready())) continue;
    const bool is_preferred =
        schedule_ == Schedule::random
            ? random_() % ++candidates == 0
            : stream.kind.is_urgent == (schedule_ == Schedule::communication_first);
    if (chosen == nullptr || is_preferred) chosen = &stream;
  }
  if (chosen == nullptr) return false;
  const auto [task, actor] = std::move(chosen->queue.front());
  chosen->queue.pop_front();
  if (task.run) task.run(actor);
  ++done_.ticks[actor.stream];
  return true;
}

bool Streams::reverses_warps() {
  return schedule_ == Schedule::random ? random_() % 2 == 0
                                       : schedule_ == Schedule::communication_first;
}

}  // namespace cuda_model
