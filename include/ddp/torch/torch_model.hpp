#pragma once

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/data/seed.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/model/framework_hook.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/storage.hpp"
#include "ddp/model/visitor.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/torch/autograd_pass.hpp"
#include "ddp/torch/gated_storage.hpp"
#include "ddp/torch/generators.hpp"
#include "ddp/torch/marks.hpp"
#include "ddp/torch/modules.hpp"
#include "ddp/torch/optimizer_guard.hpp"
#include "ddp/torch/parameters.hpp"
#include "ddp/torch/tensors.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// The options of a `TorchModel`.
struct TorchOptions {
  /// Replaces PyTorch's parameter groups. It must always give a tensor the same answer.
  std::function<ParameterOptions(const std::string& name, const at::Tensor& parameter)>
      parameter_options{};
  /// If set, a gradient is sent as soon as autograd has computed it. If not, a closure may read and
  /// change its own part of the gradient in `grad()`.
  bool overlap = true;
  /// Fills a parameter that is on the meta device, when the first trainer is built. It is given one
  /// tensor of zeros at a time, on the CPU. A split parameter is given whole.
  std::function<void(const std::string& name, const at::Tensor& parameter)> initialize{};
};

/// Frees the values of a module's trained parameters, by moving those to the meta device. A model
/// that is too large for one rank can so be built block by block.
template <detail::ModuleLike M>
void to_meta(const M& module) {
  detail::move_to_meta(
      detail::named_tensors(detail::module_in(module), detail::TensorRole::parameter));
}

/// Makes a libtorch module a model. A closure only has to call `backward()` on its summed loss.
///
/// A trainer moves the parameters into its own memory, where the module goes on using them, also
/// after the trainer is gone. A parameter that shares its storage is not moved, so that views stay
/// valid and an RNN's weights stay contiguous for cuDNN. A parameter that requires no gradient when
/// the first trainer is built is treated as a constant.
class TorchModel final : private detail::FrameworkHook {
 public:
  /// Refers to a module, which must outlive the model.
  explicit TorchModel(torch::nn::Module& module, TorchOptions options = {})
      : TorchModel{std::shared_ptr<torch::nn::Module>{std::shared_ptr<void>{}, &module},
                   std::move(options)} {}

  /// Shares ownership of the holder's module. Throws if the holder is empty.
  template <std::derived_from<torch::nn::Module> M>
  explicit TorchModel(const torch::nn::ModuleHolder<M>& module, TorchOptions options = {})
      : TorchModel{module.is_empty() ? nullptr : module.ptr(), std::move(options)} {}

  /// Shares ownership of the module. Throws if it is null.
  explicit TorchModel(std::shared_ptr<torch::nn::Module> module, TorchOptions options = {})
      : TorchModel{std::move(options), [kept = std::move(module)](detail::TensorRole role) {
                     if (!kept)
                       detail::throw_error("a ddp::TorchModel needs a module, but was given null");
                     return detail::named_tensors(*kept, role);
                   }} {}

  /// Shares ownership of a TorchScript module.
  explicit TorchModel(const torch::jit::Module& module, TorchOptions options = {})
      : TorchModel{std::move(options), [module](detail::TensorRole role) {
                     return detail::named_tensors(module, role);
                   }} {}

  TorchModel(const TorchModel&) = delete;
  TorchModel& operator=(const TorchModel&) = delete;
  TorchModel(TorchModel&&) = default;
  TorchModel& operator=(TorchModel&&) = default;
  ~TorchModel() = default;  // NOLINT(*-virtual-class-destructor): it is final.

  /// Visits the parameters and then the buffers, under the names that they have in a `state_dict`.
  void visit_parameters(auto&& visit) {
    for (const auto& [name, tensor] : tensors_(detail::TensorRole::parameter)) {
      if (detail::ParameterMemory* memory = parameters_.memory_of(name, tensor)) {
        visit_trained(visit, {name, tensor, memory});
      } else {
        visit_buffer(visit, name, tensor, /*is_constant=*/true);
      }
    }
    for (const auto& [name, tensor] : tensors_(detail::TensorRole::buffer))
      visit_buffer(visit, name, tensor, /*is_constant=*/false);
  }

 private:
  using ListTensors = std::function<detail::NamedTensors(detail::TensorRole)>;
  using Phase = detail::OptimizerGuard::Phase;

  TorchModel(TorchOptions options, ListTensors tensors)
      : tensors_{std::move(tensors)},
        options_{std::move(options)},
        parameters_{options_.initialize} {
    make_contiguous();
    detail::framework_allocator() = detail::allocate_through_libtorch;
  }

  /// Makes each strided tensor contiguous, unless it shares its storage with another tensor.
  void make_contiguous() const {
    std::vector<at::Tensor> all;
    for (const auto role : {detail::TensorRole::parameter, detail::TensorRole::buffer}) {
      for (const auto& named : tensors_(role)) all.push_back(named.second);
    }
    for (const at::Tensor& tensor : all) {
      if (!tensor.has_storage() || detail::order_of(detail::as_real(tensor))) continue;
      const auto is_alias = [&](const at::Tensor& other) {
        return !other.is_same(tensor) && other.has_storage() && other.is_alias_of(tensor);
      };
      if (std::none_of(all.begin(), all.end(), is_alias))
        tensor.set_data(tensor.detach().contiguous());
    }
  }

  std::vector<detail::TorchLeaf> leaves() {
    return parameters_.leaves_among(tensors_(detail::TensorRole::parameter));
  }

  void visit_trained(const auto& visit, const detail::TorchLeaf& leaf) {
    if (!leaf.tensor.is_leaf())
      detail::throw_error("'", leaf.name, "' is computed from other tensors; register those");
    const ParameterOptions options = options_.parameter_options
                                         ? options_.parameter_options(leaf.name, leaf.tensor)
                                         : ParameterOptions{};
    const detail::GatedStorage* gated = detail::GatedStorage::of(leaf.tensor);
    const auto use = [&]<class T>(detail::Storage<T> value) {
      if (gated != nullptr) value.data = static_cast<T*>(gated->address_of(leaf.tensor));
      detail::Storage<T> grad = value;
      grad.data = leaf.memory->grad.as<T>().data();
      visit(leaf.name, detail::VisitedParameter<T>{value, grad, options, leaf.memory, this,
                                                   detail::TensorMarks::all().find(leaf.tensor)});
    };
    detail::with_floating_storage(leaf.name, detail::as_real(leaf.tensor), use,
                                  detail::has_elements(leaf.tensor) && gated == nullptr);
  }

  static void visit_buffer(const auto& visit, std::string_view name, const at::Tensor& tensor,
                           bool is_constant) {
    detail::require_plain(name, tensor);
    const detail::Partition* mark = detail::TensorMarks::all().find(tensor);
    if (is_constant && mark != nullptr && mark->is_partial)  // It has no gradient.
      mark = mark->is_tied ? &detail::partition_of(tied) : nullptr;
    detail::with_any_storage(name, detail::as_real(tensor),
                             [&]<class T>(const detail::Storage<T>& storage) {
                               visit(name, detail::Buffer<T>{storage, is_constant, mark});
                             });
  }

  void rebind(std::weak_ptr<const void> trainer) override {
    guard_ = std::make_shared<detail::OptimizerGuard>(std::move(trainer));
    if (!first_seed_) first_seed_ = detail::torch_seed();
    late_.clear();
    bound_ = leaves();
    for (const auto& named : tensors_(detail::TensorRole::parameter))
      named.second.mutable_grad().reset();
    for (const detail::TorchLeaf& leaf : bound_) guard_->watch(leaf.tensor);
    parameters_.rebind(bound_);
  }

  void run_on_stream(OnStream on_stream, detail::FunctionRef<void()> task) override {
    detail::on_current_stream(bound_.empty() ? leaves().front().tensor : bound_.front().tensor,
                              on_stream, task);
  }

  /// Autograd then refuses a graph that has saved the old values, and autocast drops its copies.
  void note_values_written() override {
    for (const detail::TorchLeaf& leaf : bound_) leaf.tensor.unsafeGetTensorImpl()->bump_version();
    at::autocast::clear_cache();
    if (std::exchange(is_in_step_, false)) guard_->enter(Phase::after_closure);
  }

  [[nodiscard]] bool has_late_gradients() const override { return !late_.empty(); }

  [[nodiscard]] bool is_frozen() override {
    return std::ranges::none_of(
        leaves(), [](const detail::TorchLeaf& leaf) { return leaf.tensor.requires_grad(); });
  }

  void run_closure(Backward& pass, Seed seed, OnStream on_stream,
                   detail::FunctionRef<void()> closure) override {
    const std::vector<detail::TorchLeaf> all = leaves();
    for (const detail::TorchLeaf& leaf : all) {
      if (detail::TorchParameters::is_adopted(*leaf.memory)) continue;
      detail::throw_error("'", leaf.name,
                          "' was frozen when the trainer was built, and is not now. Build a new "
                          "trainer, or freeze it only after building one");
    }
    std::optional<detail::GeneratorGuard> generators;
    const std::uint64_t own = detail::torch_seed();
    const std::uint64_t common =
        seed.tensor_group != nullptr ? seed_of_first(*seed.tensor_group, own) : own;
    if (!seed.is_reproducible || own == first_seed_)
      generators.emplace(all.front().tensor.device(), derive_seed(common, seed.key));
    reseed_ = [&](std::uint64_t key) {
      if (generators) generators->seed(derive_seed(common, key));
    };

    // Without overlap an optimizer finds real gradients, so only changed values reveal it.
    const bool compares_values =
        !options_.overlap && closures_++ < 2 && !all.front().memory->is_value_sharded();
    const at::Tensor before = compares_values ? squares_of(all) : at::Tensor{};
    is_in_step_ = true;
    guard_->enter(options_.overlap ? Phase::overlapping : Phase::real);
    detail::AutogradPass{all, late_, pass, on_stream, options_.overlap}.run(closure);
    if (guard_->enter(Phase::after_closure) && compares_values &&
        !at::allclose(before, squares_of(all), 0, 0, /*equal_nan=*/true))
      detail::throw_error("a closure has changed the parameters. ", detail::OptimizerGuard::advice);
  }

  void run_evaluation(detail::FunctionRef<void()> task) override {
    const c10::AutoGradMode recording{false};
    task();
  }

  /// A cast that autocast has cached would join the graphs of two passes.
  void begin_forward(std::uint64_t key) override {
    reseed_(key);
    at::autocast::clear_cache();
  }

  void refuse_gradient_use(bool refuses) override {
    guard_->enter(refuses ? Phase::reduced : Phase::after_closure);
  }

  /// Collective. Returns the seed of the group's rank 0.
  static std::uint64_t seed_of_first(World& group, std::uint64_t own) {
    return detail::read_as<std::uint64_t>(detail::control_plane_of(group).join(
        {.name = "accumulate or step"}, detail::bytes_of(own)));
  }

  static at::Tensor squares_of(const std::vector<detail::TorchLeaf>& leaves) {
    std::vector<at::Tensor> sums;
    sums.reserve(leaves.size());
    for (const detail::TorchLeaf& leaf : leaves)
      sums.push_back(detail::as_real(leaf.tensor).detach().to(at::kDouble).square().sum());
    return at::stack(sums);
  }

  ListTensors tensors_;
  TorchOptions options_;
  detail::TorchParameters parameters_;
  std::vector<detail::TorchLeaf> bound_;  // The leaves that the latest trainer has taken.
  detail::LateGradients late_;
  std::shared_ptr<detail::OptimizerGuard> guard_;
  std::optional<std::uint64_t> first_seed_;  // It is the seed when the first trainer was built.
  std::function<void(std::uint64_t key)> reseed_;  // It is valid only during a closure.
  std::int64_t closures_ = 0;
  bool is_in_step_ = false;
};

}  // namespace ddp
