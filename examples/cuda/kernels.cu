#include <array>

#include "examples/cuda/gpu.hpp"
#include "examples/cuda/kernels.hpp"

namespace mlp {
namespace {

constexpr int threads = 256;
constexpr int tile = 16;

__device__ float& at(const Matrix& matrix, int row, int column) {
  return matrix.data[row * matrix.row_stride + column * matrix.column_stride];
}

template <class Body>
__global__ void for_each_kernel(int rows, int columns, Body body) {
  const int index = static_cast<int>(blockIdx.x * threads + threadIdx.x);
  if (index < rows * columns) body(index / columns, index % columns);
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), int blocks, cudaStream_t stream,
            Parameters... arguments) {
  std::array<void*, sizeof...(Parameters)> addresses{&arguments...};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), static_cast<unsigned>(blocks),
                         threads, addresses.data(), 0, stream));
}

/// Calls `body(row, column)` for each element, with one thread per element.
template <class Body>
void for_each(int rows, int columns, cudaStream_t stream, Body body) {
  launch(for_each_kernel<Body>, (rows * columns + threads - 1) / threads, stream, rows, columns,
         body);
}

struct Embed {
  const int* tokens = nullptr;
  Matrix table, out;
  __device__ void operator()(int row, int column) const {
    at(out, row, column) = at(table, tokens[row], column);
  }
};

struct EmbedBackward {
  const int* tokens = nullptr;
  Matrix d_out, d_table;
  __device__ void operator()(int row, int column) const {
    atomicAdd(&at(d_table, tokens[row], column), at(d_out, row, column));
  }
};

struct FillRows {
  const float* bias = nullptr;
  Matrix out;
  __device__ void operator()(int row, int column) const {
    at(out, row, column) = bias != nullptr ? bias[column] : 0;
  }
};

struct AddColumnSum {
  Matrix in;
  float* sums = nullptr;
  __device__ void operator()(int /*row*/, int column) const {
    float sum = 0;
    for (int row = 0; row < in.rows; ++row) sum += at(in, row, column);
    sums[column] += sum;
  }
};

struct Gate {
  Matrix gate, x;
  __device__ void operator()(int row, int column) const {
    if (at(gate, row, column) <= 0) at(x, row, column) = 0;
  }
};

struct CrossEntropy {
  Matrix logits;
  const int* targets = nullptr;
  float scale = 1;
  float* losses = nullptr;

  __device__ void operator()(int row, int /*column*/) const {
    float* logit = &at(logits, row, 0);
    float largest = logit[0];
    for (int i = 1; i < logits.columns; ++i) largest = fmaxf(largest, logit[i]);
    float sum = 0;
    for (int i = 0; i < logits.columns; ++i) sum += expf(logit[i] - largest);
    losses[row] = logf(sum) + largest - logit[targets[row]];
    for (int i = 0; i < logits.columns; ++i) logit[i] = scale * expf(logit[i] - largest) / sum;
    logit[targets[row]] -= scale;
  }
};

/// Each block computes one tile of `out`. It stages the tiles of `a` and `b` in shared memory, so
/// that each element is read from global memory once per block instead of once per thread.
__global__ void product_kernel(Matrix a, Matrix b, Matrix out) {
  __shared__ float a_tile[tile][tile];  // NOLINT(*-avoid-c-arrays)
  __shared__ float b_tile[tile][tile];  // NOLINT(*-avoid-c-arrays)
  const int tiles_across = (out.columns + tile - 1) / tile;
  const int y = static_cast<int>(threadIdx.x) / tile;
  const int x = static_cast<int>(threadIdx.x) % tile;
  const int row = static_cast<int>(blockIdx.x) / tiles_across * tile + y;
  const int column = static_cast<int>(blockIdx.x) % tiles_across * tile + x;

  float sum = 0;
  for (int start = 0; start < a.columns; start += tile) {
    a_tile[y][x] = row < a.rows && start + x < a.columns ? at(a, row, start + x) : 0;
    b_tile[y][x] = start + y < b.rows && column < b.columns ? at(b, start + y, column) : 0;
    __syncthreads();
    for (int k = 0; k < tile; ++k) sum += a_tile[y][k] * b_tile[k][x];
    __syncthreads();
  }
  if (row < out.rows && column < out.columns) at(out, row, column) += sum;
}

}  // namespace

void embed(const int* tokens, Matrix table, Matrix out, cudaStream_t stream) {
  for_each(out.rows, out.columns, stream, Embed{tokens, table, out});
}

void embed_backward(const int* tokens, Matrix d_out, Matrix d_table, cudaStream_t stream) {
  for_each(d_out.rows, d_out.columns, stream, EmbedBackward{tokens, d_out, d_table});
}

void fill_rows(const float* bias, Matrix out, cudaStream_t stream) {
  for_each(out.rows, out.columns, stream, FillRows{bias, out});
}

void add_column_sums(Matrix in, float* sums, cudaStream_t stream) {
  for_each(1, in.columns, stream, AddColumnSum{in, sums});
}

void add_product(Matrix a, Matrix b, Matrix out, cudaStream_t stream) {
  const int tiles = (out.rows + tile - 1) / tile * ((out.columns + tile - 1) / tile);
  launch(product_kernel, tiles, stream, a, b, out);
}

void gate_by(Matrix gate, Matrix x, cudaStream_t stream) {
  for_each(x.rows, x.columns, stream, Gate{gate, x});
}

void cross_entropy(Matrix logits, const int* targets, float scale, float* losses,
                   cudaStream_t stream) {
  for_each(logits.rows, 1, stream, CrossEntropy{logits, targets, scale, losses});
}

}  // namespace mlp
