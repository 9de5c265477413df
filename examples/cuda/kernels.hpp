/// These are the model's kernels. Each is enqueued on `stream`, and works on row-major device
/// memory.
#pragma once

#include <cuda_runtime_api.h>

namespace mlp {

/// A matrix, or a transposed view of one.
struct Matrix {
  float* data = nullptr;
  int rows = 0;
  int columns = 0;
  int row_stride = columns;
  int column_stride = 1;

  [[nodiscard]] Matrix transposed() const {
    return {data, columns, rows, column_stride, row_stride};
  }
};

/// Row i of `out` becomes row `tokens[i]` of `table`.
void embed(const int* tokens, Matrix table, Matrix out, cudaStream_t stream);
void embed_backward(const int* tokens, Matrix d_out, Matrix d_table, cudaStream_t stream);

/// Each row of `out` becomes `bias`, or zero if that is null.
void fill_rows(const float* bias, Matrix out, cudaStream_t stream);
void add_column_sums(Matrix in, float* sums, cudaStream_t stream);

/// out += a b
void add_product(Matrix a, Matrix b, Matrix out, cudaStream_t stream);

/// Zeroes `x` where `gate` is not positive. This is a ReLU if both are the same matrix, and the
/// ReLU's backward pass if `x` is the gradient.
void gate_by(Matrix gate, Matrix x, cudaStream_t stream);

/// Writes each row's loss, and replaces its logits by `scale` times their gradient.
void cross_entropy(Matrix logits, const int* targets, float scale, float* losses,
                   cudaStream_t stream);

}  // namespace mlp
