#pragma once

#include <chrono>
#include <cstddef>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/device/cuda/runtime.hpp"
#include "ddp/device/cuda/streams.hpp"
#include "ddp/device/stamps.hpp"

namespace ddp::detail {

/// Stamps as CUDA events, so they tell when the GPU did the work and not when it was launched.
class GpuStamps final : public Stamps {
 public:
  explicit GpuStamps(Lanes& lanes) : lanes_{&lanes} {}

  void stamp(Lane lane) override {
    cudaStream_t compute = lanes_->compute();  // It also makes the GPU this thread's.
    if (used_ == events_.size()) events_.emplace_back(cudaEventDefault);
    events_[used_++].record(lane == Lane::compute ? compute : lanes_->communication());
  }

  /// One more stamp, which an idle GPU reaches at once, ties its clock to the host's.
  std::vector<Clock::time_point> take() override {
    stamp(Lane::compute);
    lanes_->finish_own_work();
    const Clock::time_point now = Clock::now();

    std::vector<Clock::time_point> times(std::exchange(used_, 0) - 1);
    for (std::size_t i = 0; i < times.size(); ++i)
      times[i] = now - std::chrono::round<Clock::duration>(events_[times.size()].since(events_[i]));
    return times;
  }

 private:
  Lanes* lanes_;
  std::vector<GpuEvent> events_;
  std::size_t used_ = 0;
};

}  // namespace ddp::detail
