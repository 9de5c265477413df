#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

namespace ddp::detail {

/// Returns the seed that the program last gave to libtorch.
inline std::uint64_t torch_seed() { return at::detail::getDefaultCPUGenerator().current_seed(); }

/// The states of libtorch's default generators for the CPU and for one device, at one moment.
class GeneratorStates {
 public:
  explicit GeneratorStates(at::Device device) {
    add(at::detail::getDefaultCPUGenerator());
    if (!device.is_cpu()) add(at::globalContext().defaultGenerator(device));
  }

  /// Returns whether the device's generator is where it was in `other`.
  [[nodiscard]] bool matches_on_device(const GeneratorStates& other) const {
    return states_.back().second.equal(other.states_.back().second);
  }

  void restore() {
    for (auto& [generator, state] : states_) {
      const std::lock_guard lock{generator.mutex()};
      generator.set_state(state);
    }
  }

  /// Seeds the generators themselves, and keeps the states that `restore` gives back.
  void seed_generators(std::uint64_t seed) {
    for (auto& [generator, state] : states_) {
      const std::lock_guard lock{generator.mutex()};
      generator.set_current_seed(seed);
    }
  }

 private:
  void add(at::Generator generator) {
    const std::lock_guard lock{generator.mutex()};
    states_.emplace_back(generator, generator.get_state());
  }

  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

/// When it ends, the generators continue from where they were when it was made.
class GeneratorGuard {
 public:
  explicit GeneratorGuard(at::Device device) : before_{device} {}
  /// Also makes the generators draw from `seed` meanwhile.
  GeneratorGuard(at::Device device, std::uint64_t seed) : before_{device} {
    before_.seed_generators(seed);
  }

  void seed(std::uint64_t seed) { before_.seed_generators(seed); }
  GeneratorGuard(const GeneratorGuard&) = delete;
  GeneratorGuard& operator=(const GeneratorGuard&) = delete;
  ~GeneratorGuard() {
    before_.restore();
  }  // NOLINT(bugprone-exception-escape): the states are valid.

 private:
  GeneratorStates before_;
};

}  // namespace ddp::detail
