#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <exception>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/testing/checks.hpp"

namespace ddp::detail {

/// The checks of `check_training`. Each is collective.
class TrainingChecks {
 public:
  /// Makes and checks the baseline run, with which the others are compared.
  TrainingChecks(const PolicyChecker& checker, MakeTestTrainer make, bool is_exact)
      : checker_{&checker}, make_{make}, is_exact_{is_exact} {
    baseline_ = finish(*make_());
  }

  void check_descent() const {
    double slope = 0;
    for (std::size_t i = 0; const float x : gradient_of(0, 0)) slope += x * baseline_[i++];
    checker_->require(slope < 0, "the values do not move against their gradient");
  }

  void check_skipped_steps() const {
    const std::unique_ptr<TestTrainer> trainer = make_();
    train(*trainer, halfway);
    std::vector<float> with_nan = gradient_of(0, halfway);
    if (world().rank() == world().size() - 1)
      with_nan[with_nan.size() / 2] = static_cast<float>(quotient(0, 0));
    checker_->require(!trainer->step(with_nan).updated,
                      "a NaN on one rank does not stop the update");
    trainer->step({});
    checker_->require(finish(*trainer) == baseline_, "a skipped step changes the later ones");
  }

  void check_resume() const {
    const TemporaryDirectory directory{world()};
    {
      const std::unique_ptr<TestTrainer> first = make_();
      train(*first, halfway);
      first->save(directory.path);
    }
    const std::unique_ptr<TestTrainer> second = make_();
    second->load(directory.path);
    checker_->require(finish(*second) == baseline_,
                      "a resumed run differs from an unbroken one; does visit_state name all "
                      "that changes?");
  }

  void check_sharding(TestTrainer& sharded) const {
    const std::vector<double> values = finish(sharded);
    checker_->require(!is_exact_ || values == baseline_, "ddp::Zero3 changes the result");
  }

 private:
  static constexpr std::int64_t halfway = 4;
  static constexpr std::int64_t all_steps = 8;
  static constexpr int max_ranks_with_data = 8;

  /// A directory whose path all ranks know. Rank 0 creates and removes it.
  struct TemporaryDirectory {
    explicit TemporaryDirectory(World& world) : is_owner{world.rank() == 0} {
      path = world.broadcast(run_on_all_ranks(world, {.name = "check_policy"}, [&] {
        const char* parent = std::getenv("TMPDIR");  // NOLINT(concurrency-mt-unsafe)
        std::string made = path_in(parent != nullptr ? parent : "/tmp", "ddp-check-XXXXXX");
        if (is_owner && ::mkdtemp(made.data()) == nullptr) throw_file_error("create", made);
        return made;
      }));
    }
    TemporaryDirectory(const TemporaryDirectory&) = delete;
    TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
    ~TemporaryDirectory() {
      try {
        if (is_owner) remove_flat_directory(path);
      } catch (const std::exception& error) {
        warn(error.what());
      }
    }

    bool is_owner;
    std::string path;
  };

  /// Returns small multiples of a power of two, whose sums are exact in any order and precision. An
  /// element keeps its sign from step to step, and those of the last tensor are zero.
  static std::vector<float> gradient_of(int rank, std::int64_t step) {
    if (rank >= max_ranks_with_data) return {};
    std::vector<float> gradient(TestTrainer::elements);
    for (std::size_t i = 0; i < TestTrainer::elements - TestTrainer::sizes.back(); ++i) {
      const std::size_t multiple = (i / 2 + static_cast<std::size_t>(step + rank)) % 8 + 1;
      gradient[i] = static_cast<float>(multiple) / (i % 2 == 0 ? 1024.0F : -1024.0F);
    }
    return gradient;
  }

  [[nodiscard]] double true_norm(std::int64_t step) const {
    const int ranks = std::min(world().size(), max_ranks_with_data);
    std::vector<double> sum(TestTrainer::elements);
    for (int rank = 0; rank < ranks; ++rank) {
      for (std::size_t i = 0; const float x : gradient_of(rank, step)) sum[i++] += x;
    }
    double squares = 0;
    for (const double x : sum) squares += x * x;
    return std::sqrt(squares) / ranks;
  }

  /// Steps may be skipped while a loss scale falls. The trainer throws if that never ends.
  void train(TestTrainer& trainer, std::int64_t steps) const {
    while (trainer.steps() < steps) {
      const std::int64_t step = trainer.steps();
      const StepReport report = trainer.step(gradient_of(world().rank(), step));
      const double expected = true_norm(step);
      checker_->require(
          !is_exact_ || !report.updated || std::abs(report.grad_norm - expected) < 1e-6 * expected,
          "the mean gradient has the norm ", report.grad_norm, ", and not ", expected);
    }
  }

  std::vector<double> finish(TestTrainer& trainer) const {
    train(trainer, all_steps);
    std::vector<double> values = trainer.values();
    checker_->require(std::all_of(values.begin(), values.end(), is_finite),
                      "a value is not finite; is zero divided by zero?");
    checker_->require(world().broadcast(values) == values, "the replicas differ");
    return values;
  }

  [[nodiscard]] World& world() const { return checker_->world(); }

  const PolicyChecker* checker_;
  MakeTestTrainer make_;
  bool is_exact_;
  std::vector<double> baseline_;
};

DDP_DECL void check_training(const PolicyChecker& checker, MakeTestTrainer make,
                             MakeTestTrainer make_sharded, bool is_optimizer, bool is_exact) {
  const TrainingChecks checks{checker, make, is_exact};
  if (is_optimizer) checks.check_descent();
  checks.check_skipped_steps();
  checks.check_resume();
  checks.check_sharding(*make_sharded());
}

}  // namespace ddp::detail
