/// Launches the kernels. All addresses are the device's, unless they are said to be pinned.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include <cuda_runtime_api.h>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/cuda/kernels/chunk.cuh"
#include "ddp/device/cuda/kernels/cursor.cuh"
#include "ddp/device/cuda/kernels/fingerprint.cuh"
#include "ddp/device/cuda/kernels/fixed_point.cuh"
#include "ddp/device/cuda/kernels/move.cuh"
#include "ddp/device/cuda/kernels/muon.cuh"
#include "ddp/device/cuda/kernels/norm.cuh"
#include "ddp/device/cuda/kernels/update.cuh"
#include "ddp/device/cuda/launchers.hpp"
#include "ddp/device/cuda/runtime.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/norm_order.hpp"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

struct Grid {
  std::int64_t blocks = 1;
  unsigned threads = block_threads;
};

template <int Lanes>
Grid grid_for(const Segments& segments) {
  return {divide_up(segments.stop - segments.start, block_offsets<Lanes>)};
}

/// Unlike `<<<>>>` and `cudaGetLastError`, this neither reports nor clears an earlier error of the
/// program.
template <class... Parameters>
void launch_kernel(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
                   std::type_identity_t<Parameters>... arguments) {
  if (grid.blocks == 0) return;
  std::array<void*, sizeof...(Parameters)> addresses{&arguments...};
  check_cuda(cudaLaunchKernel(reinterpret_cast<const void*>(kernel),
                              dim3{static_cast<unsigned>(grid.blocks)}, dim3{grid.threads},
                              addresses.data(), 0, stream),
             "launch a kernel");
}

template <class T>
void launch_zero(const Segments& segments, cudaStream_t stream) {
  launch_kernel(zero_kernel<T>, grid_for<lanes_of<T>>(segments), stream, segments);
}

template <class To, class From, Store How>
void launch_move(const Segments& segments, cudaStream_t stream) {
  launch_kernel(move_kernel<To, From, How>, grid_for<lanes_of<To, From>>(segments), stream,
                segments);
}

/// See `Backend::square_tiles`.
template <class T>
void launch_square_tiles(const Segments& segments, double* tiles, cudaStream_t stream) {
  const std::int64_t count = divide_up(segments.stop - segments.start, norm_tile);
  launch_kernel(tile_kernel<T>, {divide_up<std::int64_t>(count, tiles_per_block)}, stream, segments,
                tiles);
}

/// `tiles` must be aligned to 16 bytes.
template <class Unused = void>
void launch_add_tiles(const double* tiles, std::int64_t count, double* sum, Store how,
                      cudaStream_t stream) {
  launch_kernel(total_kernel<Unused>, {.threads = warp_threads}, stream, tiles, count, sum, how);
}

/// Sums the squares. `tiles` must have room for one `double` for every `norm_tile` offsets.
template <class T>
void launch_measure(const Segments& segments, double* tiles, double* sum, Store how,
                    cudaStream_t stream) {
  launch_square_tiles<T>(segments, tiles, stream);
  launch_add_tiles(tiles, divide_up(segments.stop, norm_tile), sum, how, stream);
}

template <class From, Store How>
void launch_encode(const Segments& segments, const Encoding& encoding, cudaStream_t stream) {
  launch_kernel(encode_kernel<From, How>, grid_for<lanes_of<From>>(segments), stream, segments,
                encoding);
}

template <class Word>
void launch_fingerprint(const FingerprintJob& job, cudaStream_t stream) {
  if (job.segments.count == 0) return;
  const std::int64_t places = job.segments.stop - job.segments.start + Sampling::block;
  launch_kernel(fingerprint_kernel<Word>,
                {divide_up(places, fingerprint_blocks * job.sampling.period * Sampling::block)},
                stream, job);
}

/// This and the next two are templates, since a plain kernel cannot be defined in a header.
template <class Unused>
void launch_measure_exactly(const Segments& segments, ExactSum* exact_sum, cudaStream_t stream) {
  launch_kernel(squares_kernel<Unused>, grid_for<square_lanes>(segments), stream, segments,
                exact_sum);
}

template <class Unused>
void launch_close(ExactSum* exact_sum, double* sum, cudaStream_t stream) {
  launch_kernel(close_kernel<Unused>, {.threads = 1}, stream, exact_sum, sum);
}

template <class Unused = void>
void launch_decide(const DecideArguments& arguments, cudaStream_t stream) {
  launch_kernel(decide_kernel<Unused>, {.threads = 1}, stream, arguments);
}

template <class Rule, class Value, class Grad>
void launch_update(const UpdateArguments& arguments, cudaStream_t stream) {
  launch_kernel(update_kernel<Rule, Value, Grad>,
                grid_for<lanes_of<Value, Grad>>(arguments.job.segments), stream, arguments);
}

template <class T>
void launch_muon_direction(const MuonArguments<T>& arguments, float* direction, double* sums,
                           cudaStream_t stream) {
  const Segments all = Segments::of(direction, direction, arguments.size);
  launch_kernel(muon_direction_kernel<T>, grid_for<muon_lanes>(all), stream, all, arguments);
  // The tiles' sums are read in aligned pairs.
  launch_measure<float>(all, sums + 2, sums, Store::assign, stream);
  launch_kernel(normalize_kernel<>, grid_for<muon_lanes>(all), stream, all, sums, arguments.eps);
}

template <class T>
void launch_muon_update(const MuonArguments<T>& arguments, const float* direction,
                        cudaStream_t stream) {
  const Segments all = Segments::of(arguments.value, direction, arguments.size);
  launch_kernel(muon_descent_kernel<T>, grid_for<muon_lanes>(all), stream, all, arguments);
}

}  // namespace ddp::detail
