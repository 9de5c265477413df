#include "examples/cuda/model.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>

#include "ddp/model/for_each_parameter.hpp"

namespace mlp {
namespace {

Matrix matrix(std::span<float> elements, const ddp::Shape& shape) {
  return {elements.data(), static_cast<int>(shape[0]), static_cast<int>(shape[1])};
}

}  // namespace

Dense::Dense(std::int64_t inputs, std::int64_t outputs, cudaStream_t stream)
    : weight_{{inputs, outputs}},
      bias_{on_device<float>(outputs)},
      bias_grad_{on_device<float>(outputs)} {
  fill_rows(nullptr, {bias_.get(), 1, static_cast<int>(outputs)}, stream);
}

void Dense::forward(Matrix x, Matrix y, cudaStream_t stream) {
  fill_rows(bias_.get(), y, stream);
  add_product(x, matrix(weight_.value(), weight_.shape()), y, stream);
}

void Dense::backward(Matrix x, Matrix dy, Matrix dx, cudaStream_t stream) {
  add_product(x.transposed(), dy, matrix(weight_.grad(), weight_.shape()), stream);
  add_column_sums(dy, bias_grad_.get(), stream);
  fill_rows(nullptr, dx, stream);
  add_product(dy, matrix(weight_.value(), weight_.shape()).transposed(), dx, stream);
}

Model::Model(const Sizes& sizes, std::int64_t windows, std::uint64_t seed)
    : sizes_{sizes},
      embedding_{{sizes.vocabulary, sizes.embedding}},
      hidden_{sizes.context * sizes.embedding, sizes.hidden, stream()},
      output_{sizes.hidden, sizes.vocabulary, stream()},
      staged_tokens_{pinned<int>(windows * (sizes.context + 1))},
      tokens_{on_device<int>(windows * (sizes.context + 1))},
      staged_losses_{pinned<float>(windows)},
      losses_{on_device<float>(windows)},
      x_{on_device<float>(windows * sizes.context * sizes.embedding)},
      dx_{on_device<float>(windows * sizes.context * sizes.embedding)},
      h_{on_device<float>(windows * sizes.hidden)},
      dh_{on_device<float>(windows * sizes.hidden)},
      logits_{on_device<float>(windows * sizes.vocabulary)} {
  // The matrices are `Parameter`s, which are on the host until a trainer takes them.
  std::mt19937_64 random{seed};
  ddp::for_each_parameter(*this, [&](const ddp::ParameterView<float>& parameter) {
    if (parameter.name.ends_with("bias")) return;
    const auto inputs = static_cast<float>(parameter.name == "embedding" ? 1 : parameter.shape[0]);
    std::normal_distribution<float> normal{0, 1 / std::sqrt(inputs)};
    for (float& weight : parameter.value) weight = normal(random);
  });
}

ddp::Loss Model::loss(const common::Batch& batch) {
  if (batch.inputs.empty()) return {};
  forward(batch, 0);
  return await_loss();
}

ddp::Loss Model::backward(const common::Batch& batch, ddp::Backward& pass) {
  if (batch.inputs.empty()) return {};
  forward(batch, pass.loss_scale());
  const std::int64_t width = sizes_.context * sizes_.embedding;
  const Matrix x = rows_of(x_, width), dx = rows_of(dx_, width);
  const Matrix h = rows_of(h_, sizes_.hidden), dh = rows_of(dh_, sizes_.hidden);

  output_.backward(h, rows_of(logits_, sizes_.vocabulary), dh, stream());
  pass.ready(output_);  // Its bucket is reduced once the stream gets here.
  gate_by(h, dh, stream());
  hidden_.backward(x, dh, dx, stream());
  pass.ready(hidden_);
  embed_backward(tokens_.get(), rows_of(dx_, sizes_.embedding, sizes_.context),
                 matrix(embedding_.grad(), embedding_.shape()), stream());
  return await_loss();  // This waits only for the forward pass, so the GPU stays busy.
}

void Model::forward(const common::Batch& batch, float gradient_scale) {
  const std::int64_t inputs = std::ssize(batch.inputs);
  windows_ = inputs / sizes_.context;
  int* targets = std::ranges::copy(batch.inputs, staged_tokens_.get()).out;
  for (std::int64_t i = 0; i < windows_; ++i) {
    targets[i] = batch.targets[static_cast<std::size_t>((i + 1) * sizes_.context - 1)];
  }
  copy(staged_tokens_, tokens_, inputs + windows_, stream());

  const Matrix h = rows_of(h_, sizes_.hidden), logits = rows_of(logits_, sizes_.vocabulary);
  embed(tokens_.get(), matrix(embedding_.value(), embedding_.shape()),
        rows_of(x_, sizes_.embedding, sizes_.context), stream());
  hidden_.forward(rows_of(x_, sizes_.context * sizes_.embedding), h, stream());
  gate_by(h, h, stream());
  output_.forward(h, logits, stream());
  cross_entropy(logits, tokens_.get() + inputs, gradient_scale, losses_.get(), stream());

  copy(losses_, staged_losses_, windows_, stream());
  check(cudaEventRecord(loss_copied_.get(), stream()));
}

ddp::Loss Model::await_loss() {
  check(cudaEventSynchronize(loss_copied_.get()));
  return {std::accumulate(staged_losses_.get(), staged_losses_.get() + windows_, 0.0), windows_};
}

Matrix Model::rows_of(const Owner<float>& array, std::int64_t columns,
                      std::int64_t per_window) const {
  return {array.get(), static_cast<int>(windows_ * per_window), static_cast<int>(columns)};
}

}  // namespace mlp
