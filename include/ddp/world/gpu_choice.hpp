#pragma once

#include <atomic>

namespace ddp::detail {

/// The GPU that a rank has selected, in a form that needs no CUDA header. Any thread may use it.
class GpuChoice {
 public:
  static constexpr int none = -1;
  using MakeCurrent = void (*)(int gpu);

  [[nodiscard]] int number() const { return number_; }

  void set(int gpu, MakeCurrent function) {
    make_current_ = function;
    number_ = gpu;
  }

  /// Makes the rank's GPU, if it has one, current on this thread. A new thread starts on GPU 0,
  /// where its first CUDA call would create a context on another rank's GPU.
  void make_current() const {
    if (const int gpu = number_; gpu != none) make_current_.load()(gpu);
  }

 private:
  std::atomic<int> number_ = none;
  std::atomic<MakeCurrent> make_current_ = nullptr;
};

}  // namespace ddp::detail
