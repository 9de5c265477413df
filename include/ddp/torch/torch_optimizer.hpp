#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <typeinfo>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ddp/checkpoint/state_visitor.hpp"
#include "ddp/data/seed.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/device/cpu/cpu.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/torch/tensors.hpp"

namespace ddp {
namespace detail {

/// Reads the rate of an optimizer's first group, which a scheduler may change at any time.
struct FirstRate {
  const torch::optim::Optimizer* optimizer;

  operator double() const {  // NOLINT(google-explicit-constructor): it stands in for a `double`.
    return optimizer->param_groups().front().options().get_lr();
  }
};

}  // namespace detail

/// Makes a `torch::optim` optimizer the optimizer policy of a trainer, on the CPU or on CUDA.
///
/// In each update, the trainer puts the clipped mean gradient into `grad()`, and calls the
/// optimizer's `step()`. Checkpoints hold the optimizer's state and the rate of each of its groups.
class TorchOptimizer {
 public:
  using Role = role::Optimizer;
  using Device = Cpu;
  static constexpr std::array<std::string_view, 0> state_names{};

  /// The optimizer must outlive the trainer. A tied parameter that it has twice is removed once,
  /// since it would be updated twice.
  explicit TorchOptimizer(torch::optim::Optimizer& optimizer)
      : lr{&optimizer}, optimizer_{&optimizer} {
    if (optimizer.param_groups().empty())
      detail::throw_error("a ddp::TorchOptimizer needs an optimizer with parameters");
    std::unordered_set<const void*> seen;
    for (torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
      std::erase_if(group.params(), [&](const at::Tensor& tensor) {
        return !seen.insert(tensor.unsafeGetTensorImpl()).second;
      });
      const auto* lbfgs = dynamic_cast<const torch::optim::LBFGSOptions*>(&group.options());
      if (lbfgs != nullptr && (lbfgs->max_iter() > 1 || lbfgs->line_search_fn()))
        throw_evaluates_again();
    }
    initial_rates_ = rates();
  }

  /// Returns the sum of the groups' rates, so that the ranks compare all of them.
  [[nodiscard]] std::array<double, 1> coefficients(const UpdateContext& /*context*/) const {
    const std::vector<double> all = rates();
    return {std::accumulate(all.begin(), all.end(), 0.0)};
  }

  /// Copies a gradient into its parameter's `grad()`.
  void update_tensor(auto& tensor) {
    set_grad(tensor.name, tensor.value.data(), std::as_writable_bytes(tensor.grad).data());
  }

  /// Calls the optimizer's `step()`, with each rate multiplied by `factor` meanwhile.
  void apply_gradients(double factor) {
    index_parameters();
    parameters_.clear();
    const std::vector<double> unscaled = rates();
    for (std::size_t i = 0; i < unscaled.size(); ++i) set_rate(i, unscaled[i] * factor);
    bool has_evaluated = false;
    optimizer_->step([&] {
      if (std::exchange(has_evaluated, true)) throw_evaluates_again();
      return at::zeros({});
    });
    for (std::size_t i = 0; i < unscaled.size(); ++i) set_rate(i, unscaled[i]);
  }

  /// Saves or loads the state and the rates. A saved rate comes back unless this optimizer was
  /// built with another than the one that was saved.
  void visit_state(const StateVisitor& visit) {
    const detail::Scope& scope = detail::scope_of(visit);
    if (const std::int64_t own = checksum(); scope.save_or_load("torch_checksum", own) != own) {
      detail::throw_error(
          "the saved run had another kind of torch::optim optimizer, or gave it other groups or "
          "parameters");
    }
    std::vector<double> now = rates();
    for (std::size_t i = initial_rates_.size(); i < now.size(); ++i)
      initial_rates_.push_back(now[i]);
    std::vector<double> initial = initial_rates_;
    visit("initial_rates", std::span{initial});
    visit("rates", std::span{now});
    scope.child("archive").save_or_load_archive(
        [&] { return write_archive(); }, [&](const std::string& bytes) { read_archive(bytes); });
    for (std::size_t i = 0; visit.is_loading() && i < now.size(); ++i) {
      if (initial[i] == initial_rates_[i]) set_rate(i, now[i]);
    }
  }

  /// The rate of the first group, for reports. Change rates through the optimizer itself.
  detail::FirstRate lr;  // NOLINT(*-non-private-member-variables-in-classes): the role requires it.

 private:
  [[noreturn]] static void throw_evaluates_again() {
    detail::throw_error(
        "a trainer computes one gradient for each update, but this optimizer asks for more; "
        "give LBFGS max_iter(1) and no line search");
  }

  [[nodiscard]] std::vector<double> rates() const {
    std::vector<double> all;
    for (const auto& group : optimizer_->param_groups()) all.push_back(group.options().get_lr());
    return all;
  }

  void set_rate(std::size_t group, double rate) {
    optimizer_->param_groups()[group].options().set_lr(rate);
  }

  /// Runs once in each update, before any gradient is set, since a trainer may move the parameters.
  void index_parameters() {
    if (!parameters_.empty()) return;
    for (const auto& group : optimizer_->param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        if (parameter.mutable_grad().defined()) {
          detail::throw_error(
              "a parameter of the torch::optim optimizer has a gradient that the trainer has not "
              "reduced; give the optimizer only parameters of the trainer's model");
        }
        parameters_.emplace(parameter.const_data_ptr(), parameter);
      }
    }
  }

  void set_grad(std::string_view name, const void* value, std::byte* gradient) {
    index_parameters();
    const auto found = parameters_.find(value);
    if (found == parameters_.end()) {
      detail::throw_error(detail::Quoted{name},
                          " is trained, but the torch::optim optimizer does not have it; "
                          "give it to the optimizer, or freeze it");
    }
    found->second.mutable_grad() = detail::tensor_like(found->second, gradient).clone();
  }

  /// libtorch matches saved states to parameters by position alone, and checks no type or shape.
  [[nodiscard]] std::int64_t checksum() const {
    const torch::optim::Optimizer& optimizer = *optimizer_;
    std::uint64_t sum = detail::hash_of(typeid(optimizer).name());
    for (const auto& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        sum = derive_seed(sum, group.params().size(), static_cast<int>(parameter.scalar_type()));
        for (const std::int64_t extent : parameter.sizes()) sum = derive_seed(sum, extent);
      }
    }
    return static_cast<std::int64_t>(sum);
  }

  [[nodiscard]] std::string write_archive() const {
    // LBFGS cannot save its own scratch space, and makes it anew if it has none.
    for (auto& [parameter, state] : optimizer_->state()) {
      if (auto* lbfgs = dynamic_cast<torch::optim::LBFGSParamState*>(state.get()))
        lbfgs->al().reset();
    }
    torch::serialize::OutputArchive archive;
    optimizer_->save(archive);
    std::string bytes;
    archive.save_to([&](const void* part, std::size_t size) {
      bytes.append(static_cast<const char*>(part), size);
      return size;
    });
    return bytes;
  }

  /// The archive has the options too, but those of this program count.
  void read_archive(const std::string& bytes) {
    std::vector<std::unique_ptr<torch::optim::OptimizerOptions>> options;
    at::Device device = at::kCPU;
    for (const auto& group : optimizer_->param_groups()) {
      options.push_back(group.options().clone());
      if (!group.params().empty()) device = group.params().front().device();
    }
    torch::serialize::InputArchive archive;
    archive.load_from(bytes.data(), bytes.size(), device);
    optimizer_->state().clear();
    optimizer_->load(archive);
    for (std::size_t i = 0; i < options.size(); ++i)
      optimizer_->param_groups()[i].set_options(std::move(options[i]));
  }

  torch::optim::Optimizer* optimizer_;
  std::vector<double> initial_rates_;
  std::unordered_map<const void*, at::Tensor> parameters_;  // By address, during an update.
};

/// libtorch computes on whichever device the parameters are.
template <class Device>
struct detail::TensorUpdateOn<TorchOptimizer, Device> {
  static constexpr bool is_possible = true;

  static void prepare(std::shared_ptr<void>& /*workspace*/) {}
  static void run(TorchOptimizer& optimizer, auto& tensor, void* /*workspace*/) {
    optimizer.update_tensor(tensor);
  }
};

}  // namespace ddp
