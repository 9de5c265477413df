#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

namespace ddp::detail {

/// The seed that the program has last given to libtorch.
inline std::uint64_t torch_seed() { return at::detail::getDefaultCPUGenerator().current_seed(); }

/// While it lives, libtorch's default generators for the CPU and for `device` draw from `seed`.
/// Afterwards they go on where they were.
class SeededGenerators {
 public:
  SeededGenerators(at::Device device, std::uint64_t seed) {
    set(at::detail::getDefaultCPUGenerator(), seed);
    if (!device.is_cpu()) set(at::globalContext().defaultGenerator(device), seed);
  }

  SeededGenerators(const SeededGenerators&) = delete;
  SeededGenerators& operator=(const SeededGenerators&) = delete;

  ~SeededGenerators() {  // NOLINT(bugprone-exception-escape): each takes a state of its own.
    for (auto& [generator, state] : saved_) {
      const std::lock_guard lock{generator.mutex()};
      generator.set_state(state);
    }
  }

 private:
  void set(at::Generator generator, std::uint64_t seed) {
    const std::lock_guard lock{generator.mutex()};
    saved_.emplace_back(generator, generator.get_state());
    generator.set_current_seed(seed);
  }

  std::vector<std::pair<at::Generator, at::Tensor>> saved_;
};

}  // namespace ddp::detail
