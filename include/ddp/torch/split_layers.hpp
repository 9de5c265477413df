/// Layers that are split over a tensor group. Each draws the random numbers of the libtorch module
/// that it replaces, and so starts with its part of that module's weights. It has the same names.
#pragma once

#include <ATen/ATen.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <utility>

#include "ddp/error.hpp"
#include "ddp/model/split.hpp"
#include "ddp/torch/marks.hpp"
#include "ddp/torch/tensor_parallel.hpp"

namespace ddp {
namespace detail {

/// `expected` names the layer, and says what it takes.
inline void require_inputs(const at::Tensor& x, const at::Tensor& weight, const char* expected) {
  if (x.dim() == 0 || x.size(-1) != weight.size(1))
    throw_error(expected, ", which is ", weight.size(1), " inputs, but was given ",
                text_of(x.sizes().vec()));
}

class ColumnLinearImpl : public torch::nn::Module {
 public:
  ColumnLinearImpl(TensorParallel parallel, std::int64_t inputs, const Split& outputs,
                   bool has_bias = true)
      : parallel_{std::move(parallel)} {
    const torch::nn::Linear whole{
        torch::nn::LinearOptions{inputs, outputs.whole_size()}.bias(has_bias)};
    weight = register_parameter("weight", part_of(whole->weight, outputs.along(0)));
    if (has_bias) bias = register_parameter("bias", part_of(whole->bias, outputs.along(0)));
  }

  at::Tensor forward(const at::Tensor& x) {
    require_inputs(x, weight, "a ddp::ColumnLinear takes a whole activation");
    return at::linear(parallel_.share(x), weight, bias);
  }

  at::Tensor weight, bias;

 private:
  TensorParallel parallel_;
};

class RowLinearImpl : public torch::nn::Module {
 public:
  RowLinearImpl(TensorParallel parallel, const Split& inputs, std::int64_t outputs,
                bool has_bias = true)
      : parallel_{std::move(parallel)} {
    const torch::nn::Linear whole{
        torch::nn::LinearOptions{inputs.whole_size(), outputs}.bias(has_bias)};
    weight = register_parameter("weight", part_of(whole->weight, inputs.along(1)));
    if (has_bias) bias = register_parameter("bias", whole->bias);
    if (has_bias && parallel_.splits_sequences()) mark(bias, partial_gradient);
  }

  at::Tensor forward(const at::Tensor& x) {
    require_inputs(x, weight, "a ddp::RowLinear takes this rank's part of an activation");
    const at::Tensor y = parallel_.sum(at::linear(x, weight));
    return bias.defined() ? y + bias.to(y.scalar_type()) : y;
  }

  at::Tensor weight, bias;

 private:
  TensorParallel parallel_;
};

class SplitEmbeddingImpl : public torch::nn::Module {
 public:
  SplitEmbeddingImpl(TensorParallel parallel, const Split& vocabulary, std::int64_t width)
      : weight{register_parameter(
            "weight", part_of(
                          torch::nn::Embedding { vocabulary.whole_size(), width } -> weight,
                          vocabulary.along(0)))},
        parallel_{std::move(parallel)},
        vocabulary_{vocabulary} {}

  at::Tensor forward(const at::Tensor& ids) {
    return parallel_.embedding(weight, ids, vocabulary_);
  }

  at::Tensor logits(const at::Tensor& x) { return at::linear(parallel_.share(x), weight); }

  at::Tensor weight;

 private:
  TensorParallel parallel_;
  Split vocabulary_;
};

}  // namespace detail

/// A `torch::nn::Linear` whose outputs are split, built as `ColumnLinear{parallel, inputs, split}`.
/// A further `false` leaves out the bias. It returns this rank's outputs.
class ColumnLinear : public torch::nn::ModuleHolder<detail::ColumnLinearImpl> {
 public:
  using ModuleHolder::ModuleHolder;
};

/// A `torch::nn::Linear` whose inputs are split, built as `RowLinear{parallel, split, outputs}`. A
/// further `false` leaves out the bias. It takes this rank's inputs, and returns the whole result.
class RowLinear : public torch::nn::ModuleHolder<detail::RowLinearImpl> {
 public:
  using ModuleHolder::ModuleHolder;
};

/// A `torch::nn::Embedding` whose rows are split, built as `SplitEmbedding{parallel, split,
/// width}`. `embedding->logits(x)` is an output layer that is tied to it, and returns this rank's
/// logits.
class SplitEmbedding : public torch::nn::ModuleHolder<detail::SplitEmbeddingImpl> {
 public:
  using ModuleHolder::ModuleHolder;
};

}  // namespace ddp
