#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/testing/examiner.hpp"
#include "ddp/testing/subject.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// What must hold of training with any policy. Each check is collective.
class TrainingChecks {
 public:
  using MakeSubject = std::function<std::unique_ptr<Subject>()>;

  /// Makes and checks the undisturbed run, with which the others are compared.
  TrainingChecks(const Examiner& examiner, MakeSubject make, bool is_exact)
      : examiner_{&examiner}, make_{std::move(make)}, is_exact_{is_exact} {
    plain_ = finish(*make_());
  }

  void check_descent() const {
    double slope = 0;
    for (std::size_t i = 0; const float x : gradient_of(0, 0)) slope += x * plain_[i++];
    examiner_->require(slope < 0, "the values do not move against their gradient");
  }

  void check_skipped_steps() const {
    const std::unique_ptr<Subject> subject = make_();
    train(*subject, halfway);
    std::vector<float> spoilt = gradient_of(0, halfway);
    if (world().rank() == world().size() - 1)
      spoilt[spoilt.size() / 2] = static_cast<float>(quotient(0, 0));
    examiner_->require(!subject->step(spoilt).updated,
                       "a NaN on one rank does not stop the update");
    subject->step({});
    examiner_->require(finish(*subject) == plain_, "a skipped step changes the later ones");
  }

  void check_resume() const {
    const Scratch scratch{world()};
    {
      const std::unique_ptr<Subject> first = make_();
      train(*first, halfway);
      first->save(scratch.path);
    }
    const std::unique_ptr<Subject> second = make_();
    second->load(scratch.path);
    examiner_->require(finish(*second) == plain_,
                       "a resumed run differs from an unbroken one; does visit_state name all "
                       "that changes?");
  }

  void check_sharding(Subject& sharded) const {
    const std::vector<double> values = finish(sharded);
    examiner_->require(!is_exact_ || values == plain_, "ddp::Zero3 changes the result");
  }

 private:
  static constexpr std::int64_t halfway = 4;
  static constexpr std::int64_t all_steps = 8;
  static constexpr int max_ranks_with_data = 8;

  /// A directory that all ranks know, and that rank 0 removes.
  struct Scratch {
    explicit Scratch(World& world) : is_owner{world.rank() == 0} {
      path = world.broadcast(run_on_all_ranks(world, {.name = "check_policy"}, [&] {
        const char* parent = std::getenv("TMPDIR");  // NOLINT(concurrency-mt-unsafe)
        std::string made = path_in(parent != nullptr ? parent : "/tmp", "ddp-check-XXXXXX");
        if (is_owner && ::mkdtemp(made.data()) == nullptr) throw_file_error("create", made);
        return made;
      }));
    }
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;
    ~Scratch() {
      try {
        if (is_owner) remove_flat_directory(path);
      } catch (const std::exception& error) {
        warn(error.what());
      }
    }

    bool is_owner;
    std::string path;
  };

  /// Small multiples of a power of two, whose sums are exact in any order and any precision. An
  /// element keeps its sign from step to step, and those of the last tensor are zero.
  static std::vector<float> gradient_of(int rank, std::int64_t step) {
    if (rank >= max_ranks_with_data) return {};
    std::vector<float> gradient(Subject::elements);
    for (std::size_t i = 0; i < Subject::elements - Subject::sizes.back(); ++i) {
      const std::size_t multiple = (i / 2 + static_cast<std::size_t>(step + rank)) % 8 + 1;
      gradient[i] = static_cast<float>(multiple) / (i % 2 == 0 ? 1024.0F : -1024.0F);
    }
    return gradient;
  }

  [[nodiscard]] double true_norm(std::int64_t step) const {
    const int ranks = std::min(world().size(), max_ranks_with_data);
    std::vector<double> sum(Subject::elements);
    for (int rank = 0; rank < ranks; ++rank) {
      for (std::size_t i = 0; const float x : gradient_of(rank, step)) sum[i++] += x;
    }
    double squares = 0;
    for (const double x : sum) squares += x * x;
    return std::sqrt(squares) / ranks;
  }

  /// A loss scale may have to fall first. The trainer gives up if that does not help.
  void train(Subject& subject, std::int64_t steps) const {
    while (subject.steps() < steps) {
      const std::int64_t step = subject.steps();
      const StepReport report = subject.step(gradient_of(world().rank(), step));
      const double expected = true_norm(step);
      examiner_->require(
          !is_exact_ || !report.updated || std::abs(report.grad_norm - expected) < 1e-6 * expected,
          "the mean gradient has the norm ", report.grad_norm, ", and not ", expected);
    }
  }

  std::vector<double> finish(Subject& subject) const {
    train(subject, all_steps);
    std::vector<double> values = subject.values();
    examiner_->require(std::all_of(values.begin(), values.end(), is_finite),
                       "a value is not finite; is zero divided by zero?");
    examiner_->require(world().broadcast(values) == values, "the replicas differ");
    return values;
  }

  [[nodiscard]] World& world() const { return examiner_->world(); }

  const Examiner* examiner_;
  MakeSubject make_;
  bool is_exact_;
  std::vector<double> plain_;
};

}  // namespace ddp::detail
