#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Reports a policy's failed checks on all ranks at once.
class PolicyChecker {
 public:
  PolicyChecker(World& world, std::string_view policy) : world_{&world}, policy_{policy} {}

  [[nodiscard]] World& world() const { return *world_; }

  /// Collective. Unless the condition holds on every rank, all throw, with `fault` in the message.
  void require(bool condition, const auto&... fault) const {
    agree_on_error(*world_, {.name = "check_policy"},
                   condition ? "" : concat(policy_, " does not conform: ", fault...));
  }

 private:
  World* world_;
  std::string policy_;
};

template <class T>
void upload(const std::vector<T>& from, std::span<T> to, const MemorySpace& space) {
  space.copy(std::as_bytes(std::span{from}), to.data(), MemorySpace{});
}

template <class T>
std::vector<T> download(std::span<T> from, const MemorySpace& space) {
  std::vector<T> copy(from.size());
  MemorySpace{}.copy(std::as_bytes(from), copy.data(), space);
  return copy;
}

/// A small model and its trainer, with the policy that is being checked. The values start at zero.
class TestTrainer {
 public:
  static constexpr std::array<std::size_t, 5> sizes{1, 37, 0, 1000, 16};
  static constexpr std::size_t elements =
      std::accumulate(sizes.begin(), sizes.end(), std::size_t{0});

  TestTrainer() = default;
  TestTrainer(const TestTrainer&) = delete;
  TestTrainer& operator=(const TestTrainer&) = delete;
  virtual ~TestTrainer() = default;

  /// `gradient` holds all tensors end to end. If it is empty, this rank has no data.
  virtual StepReport step(const std::vector<float>& gradient) = 0;
  [[nodiscard]] virtual std::int64_t steps() const = 0;
  virtual std::vector<double> values() = 0;
  virtual void save(const std::string& directory) = 0;
  virtual void load(const std::string& directory) = 0;
};

using MakeTestTrainer = FunctionRef<std::unique_ptr<TestTrainer>()>;

/// Collective. Checks what must hold of training with any policy. The trainers of `make` are
/// replicated, and those of `make_sharded` use `Zero3`. `is_exact` is false for lossy sums.
DDP_DECL void check_training(const PolicyChecker& checker, MakeTestTrainer make,
                             MakeTestTrainer make_sharded, bool is_optimizer, bool is_exact);

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/testing/impl/checks.ipp"
#endif
