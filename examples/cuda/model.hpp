#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

#include "ddp/model/device_span.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/loss.hpp"

#include "examples/common/batch.hpp"
#include "examples/cuda/gpu.hpp"
#include "examples/cuda/kernels.hpp"

namespace mlp {

struct Sizes {
  std::int64_t vocabulary = 0;
  /// The model predicts the next token from this many tokens.
  std::int64_t context = 16;
  std::int64_t embedding = 32;
  std::int64_t hidden = 512;
};

/// y = x w + b. The weight is a `ddp::Parameter`, and the bias is in memory that the layer owns.
class Dense {
 public:
  Dense(std::int64_t inputs, std::int64_t outputs, cudaStream_t stream);

  void visit_parameters(auto&& visit) {
    const ddp::DeviceSpan bias{bias_.get(), outputs()}, bias_grad{bias_grad_.get(), outputs()};
    visit("weight", weight_);
    visit("bias", bias, bias_grad, ddp::ParameterOptions{.weight_decay = false});
  }

  [[nodiscard]] std::int64_t outputs() const { return weight_.shape()[1]; }

  void forward(Matrix x, Matrix y, cudaStream_t stream);
  void backward(Matrix x, Matrix dy, Matrix dx, cudaStream_t stream);

 private:
  ddp::Parameter<float> weight_;
  Owner<float> bias_;
  Owner<float> bias_grad_;
};

/// Predicts the token after a window. It concatenates the window's embeddings and applies two dense
/// layers. It computes on the current GPU, once a trainer has moved its `Parameter`s there.
class Model {
 public:
  /// `windows` is the largest number of windows that a batch will hold.
  Model(const Sizes& sizes, std::int64_t windows, std::uint64_t seed);

  void visit_parameters(auto&& visit) {
    visit("embedding", embedding_);
    visit("hidden", hidden_);
    visit("output", output_);
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }

  /// Returns the loss on the last target of each sequence. Each sequence must be one context long.
  ddp::Loss loss(const common::Batch& batch);

  /// Computes `loss` and its gradients, and marks them ready layer by layer.
  ddp::Loss backward(const common::Batch& batch, ddp::Backward& pass);

 private:
  void forward(const common::Batch& batch, float gradient_scale);
  ddp::Loss await_loss();

  /// Views the current batch's activations as a matrix with `per_window` rows for each window.
  [[nodiscard]] Matrix rows_of(const Owner<float>& array, std::int64_t columns,
                               std::int64_t per_window = 1) const;

  Sizes sizes_;
  StreamOwner stream_ = make_stream();
  EventOwner loss_copied_ = make_event();
  ddp::Parameter<float> embedding_;
  Dense hidden_;
  Dense output_;

  std::int64_t windows_ = 0;
  Owner<int> staged_tokens_, tokens_;  // Each holds the inputs and then the targets.
  Owner<float> staged_losses_, losses_;
  Owner<float> x_, dx_, h_, dh_, logits_;
};

}  // namespace mlp
