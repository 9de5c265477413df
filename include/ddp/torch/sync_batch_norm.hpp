#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/pimpl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <ostream>
#include <vector>

#include "ddp/error.hpp"
#include "ddp/torch/linear_map.hpp"
#include "ddp/world/world.hpp"

namespace ddp {
namespace detail {

/// Collective. Sums a vector of `double`s over the ranks, as an operation of autograd. Each rank's
/// loss depends on that sum, so the gradient is a sum over the ranks too.
inline at::Tensor sum_over_ranks(World& world, const at::Tensor& terms) {
  const auto sum = [&world](const at::Tensor& own) {
    const at::Tensor total = own.to(at::kCPU, at::kDouble, /*non_blocking=*/false, /*copy=*/true,
                                    at::MemoryFormat::Contiguous);
    sum_in_place(world, "SyncBatchNorm",
                 {total.data_ptr<double>(), static_cast<std::size_t>(total.numel())});
    return total.to(own.device());
  };
  return LinearMap::of(terms, sum, sum);
}

class SyncBatchNormImpl : public torch::nn::BatchNormImplBase<2, SyncBatchNormImpl> {
 public:
  SyncBatchNormImpl(World& world, const torch::nn::BatchNormOptions& settings)
      : BatchNormImplBase{settings}, world_{&world} {}

  // NOLINTNEXTLINE(*-shadowing-base-method): no module of libtorch has a virtual `forward`.
  at::Tensor forward(const at::Tensor& input) {
    if (!is_training() || world_->size() == 1) return BatchNormImplBase::forward(input);
    _check_input_dim(input);
    const std::int64_t channels = input.size(1);
    std::vector<std::int64_t> others{0};
    std::vector<std::int64_t> by_channel{channels};
    for (std::int64_t dimension = 2; dimension < input.dim(); ++dimension) {
      others.push_back(dimension);
      by_channel.push_back(1);
    }

    // The variance is taken about the mean of all ranks, so that no digits cancel.
    const at::Tensor x = input.to(at::promote_types(input.scalar_type(), at::kFloat));
    const at::Tensor own = x.sum(others).to(at::kDouble);
    const at::Tensor sums =
        sum_over_ranks(*world_, at::cat({own, own.new_full({1}, x.numel() / channels)}));
    const auto count = sums[channels].item<double>();
    if (count == 1)
      throw_error("ddp::SyncBatchNorm needs more than one value for each channel, over all ranks");
    const at::Tensor mean = sums.narrow(0, 0, channels) / std::max(count, 1.0);
    const at::Tensor centred = x - mean.to(x.dtype()).view(by_channel);
    const at::Tensor squares =
        sum_over_ranks(*world_, centred.square().sum(others).to(at::kDouble));
    if (options.track_running_stats()) track(mean, squares, count);

    at::Tensor scale = (squares / std::max(count, 1.0) + options.eps()).rsqrt().to(x.dtype());
    if (!options.affine()) return (centred * scale.view(by_channel)).to(input.dtype());
    scale = scale * weight;
    return at::addcmul(bias.view(by_channel), centred, scale.view(by_channel)).to(input.dtype());
  }

  void pretty_print(std::ostream& stream) const override {
    stream << "ddp::SyncBatchNorm(" << options.num_features() << ')';
  }

 private:
  void _check_input_dim(const at::Tensor& input) override {
    if (input.dim() < 2 || input.size(1) != options.num_features())
      throw_error("ddp::SyncBatchNorm needs an input of samples by ", options.num_features(),
                  " channels, and any further dimensions");
  }

  void track(const at::Tensor& mean, const at::Tensor& squares, double count) {
    const at::NoGradGuard no_grad;
    num_batches_tracked += 1;
    if (count == 0) return;
    const auto momentum = options.momentum();
    const double share = momentum ? *momentum : 1 / num_batches_tracked.item<double>();
    running_mean.lerp_(mean.to(running_mean.dtype()), share);
    running_var.lerp_((squares / (count - 1)).to(running_var.dtype()), share);
  }

  World* world_;
};

}  // namespace detail

/// A batch normalization whose statistics are those of all ranks' samples, built as
/// `SyncBatchNorm{world, options}`. It replaces `BatchNorm1d`, `2d` or `3d`, and has their tensors.
///
/// In training, its forward and backward passes are collective, so a rank without samples must run
/// them on an empty batch. The world must outlive it.
class SyncBatchNorm : public torch::nn::ModuleHolder<detail::SyncBatchNormImpl> {
 public:
  using ModuleHolder::ModuleHolder;
};

}  // namespace ddp
