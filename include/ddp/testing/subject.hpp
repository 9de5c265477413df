#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <string>
#include <type_traits>
#include <vector>

#include "ddp/half.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/policy/bucket/concept.hpp"
#include "ddp/policy/bucket/fixed_buckets.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/policy/precision/concept.hpp"
#include "ddp/policy/precision/precisions.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/testing/examiner.hpp"
#include "ddp/trainer.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// A small model and its trainer, with the policy that is being checked. The values start at zero.
class Subject {
 public:
  static constexpr std::array<std::size_t, 5> sizes{1, 37, 0, 1000, 16};
  static constexpr std::size_t elements =
      std::accumulate(sizes.begin(), sizes.end(), std::size_t{0});

  Subject() = default;
  Subject(const Subject&) = delete;
  Subject& operator=(const Subject&) = delete;
  virtual ~Subject() = default;

  /// `gradient` has all tensors end to end. A rank that gives none has no data.
  virtual StepReport step(const std::vector<float>& gradient) = 0;
  [[nodiscard]] virtual std::int64_t steps() const = 0;
  virtual std::vector<double> values() = 0;
  virtual void save(const std::string& directory) = 0;
  virtual void load(const std::string& directory) = 0;
};

template <class T>
struct ProbeModel {
  ProbeModel() {
    for (const std::size_t size : Subject::sizes) tensors.emplace_back(Shape{size});
  }

  void visit_parameters(auto&& visit) { visit("tensors", tensors); }

  std::vector<Parameter<T>> tensors;
};

/// `C` is the communicator, unless the policy is one.
template <class Policy, Communicator C, Sharding Stage>
class SubjectWith final : public Subject {
 public:
  SubjectWith(World& world, const auto& make) : trainer_{build(model_, world, make)} {}

  StepReport step(const std::vector<float>& gradient) override {
    if (gradient.empty()) return trainer_.step();
    return trainer_.step([&](Backward& pass) {
      std::size_t end = gradient.size();
      for (std::size_t t = sizes.size(); t-- > 0;) {
        std::vector<T> scaled(sizes[t]);
        for (std::size_t i = sizes[t]; i-- > 0;) scaled[i] = gradient[--end] * pass.loss_scale();
        Parameter<T>& tensor = model_.tensors[t];
        upload(scaled, tensor.grad(), ParameterAccess::memory(tensor).space);
        pass.ready(tensor);
      }
      return Loss{.sum = 1, .count = 1};
    });
  }

  [[nodiscard]] std::int64_t steps() const override { return trainer_.steps(); }

  std::vector<double> values() override {
    std::vector<double> all;
    trainer_.with_values([&] {
      for (Parameter<T>& tensor : model_.tensors) {
        for (const Wide<T> x : download(tensor.value(), ParameterAccess::memory(tensor).space))
          all.push_back(x);
      }
    });
    return all;
  }

  void save(const std::string& directory) override { trainer_.save(directory); }
  void load(const std::string& directory) override { trainer_.load(directory); }

 private:
  using T = typename std::conditional_t<Precision<Policy>, Policy, Fp32>::Value;
  using Trainer =
      std::conditional_t<Communicator<Policy>, ddp::Trainer<ProbeModel<T>, Policy, Stage>,
                         ddp::Trainer<ProbeModel<T>, Policy, Stage, C>>;

  static Trainer build(ProbeModel<T>& model, World& world, const auto& make) {
    if constexpr (BucketPolicy<Policy>) {
      return {model, world, make()};
    } else {
      return {model, world, make(), SizedBuckets{.bytes = 64, .first_bytes = 64}};
    }
  }

  ProbeModel<T> model_;
  Trainer trainer_;
};

}  // namespace ddp::detail
