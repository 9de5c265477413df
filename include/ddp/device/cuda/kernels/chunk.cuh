#pragma once

#include <cstdint>

#include <vector_types.h>

namespace ddp::detail {

/// The elements in the widest access of a thread: 128 bits.
template <class T>
inline constexpr int lanes_of = sizeof(uint4) / sizeof(T);

/// Consecutive elements in a thread's registers. Loops over them are unrolled, since an index that
/// varies would put them in local memory.
template <class T>
struct alignas(uint4) Chunk {
  static constexpr int lanes = lanes_of<T>;

  T lane[lanes] = {};  // NOLINT(*-avoid-c-arrays): `std::array` is for the host.

  /// From an arena, which is aligned and padded.
  __device__ static Chunk load(const T* from) {
    __builtin_assume(__isGlobal(from));
    return __builtin_bit_cast(Chunk, uint4{*reinterpret_cast<const uint4*>(from)});
  }

  /// An intrinsic, since the optimiser would split a plain store to share code with the next.
  __device__ void store(T* to) const {
    __stwb(reinterpret_cast<uint4*>(to), __builtin_bit_cast(uint4, *this));
  }

  /// From anywhere. Lanes past `count` are zero.
  __device__ static Chunk load(const T* from, int count) {
    if (is_whole(from, count)) return load(from);
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < lanes; ++i) {
      if (i < count) chunk.lane[i] = from[i];
    }
    return chunk;
  }

  __device__ void store(T* to, int count) const {
    if (is_whole(to, count)) return store(to);
#pragma unroll
    for (int i = 0; i < lanes; ++i) {
      if (i < count) to[i] = lane[i];
    }
  }

 private:
  __device__ static bool is_whole(const T* address, int count) {
    return count == lanes && reinterpret_cast<std::uintptr_t>(address) % sizeof(uint4) == 0;
  }
};

}  // namespace ddp::detail
