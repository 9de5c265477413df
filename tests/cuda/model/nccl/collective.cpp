#include "tests/cuda/model/nccl/collective.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <utility>

#include "ddp/half.hpp"

#include "tests/cuda/model/fault.hpp"

namespace cuda_model {
namespace {

using Kind = Signature::Kind;

/// Calls `action` with a value of the type.
auto with_type(ncclDataType_t type, auto action) {
  switch (type) {
    case ncclUint8:
      return action(std::uint8_t{});
    case ncclInt32:
    case ncclUint32:
      return action(std::uint32_t{});
    case ncclInt64:
    case ncclUint64:
      return action(std::uint64_t{});
    case ncclBfloat16:
      return action(ddp::bfloat16{});
    case ncclFloat16:
      return action(ddp::float16{});
    case ncclFloat32:
      return action(float{});
    case ncclFloat64:
      return action(double{});
    default:
      fault("NCCL's type ", int{type}, " is not modelled");
  }
}

std::size_t bytes_of(const Signature& signature) {
  return signature.count * with_type(signature.type, [](auto element) { return sizeof element; });
}

}  // namespace

std::size_t Collective::input_bytes() const {
  if (signature.kind == Kind::broadcast && rank != signature.root) return 0;
  return bytes_of(signature) *
         static_cast<std::size_t>(signature.kind == Kind::reduce_scatter ? ranks : 1);
}

std::size_t Collective::output_bytes() const {
  if (signature.kind == Kind::reduce && rank != signature.root) return 0;
  return bytes_of(signature) *
         static_cast<std::size_t>(signature.kind == Kind::all_gather ? ranks : 1);
}

void Collective::check_overlap() const {
  const auto from = reinterpret_cast<std::uintptr_t>(send);
  const auto to = reinterpret_cast<std::uintptr_t>(receive);
  const std::size_t own = bytes_of(signature) * static_cast<std::size_t>(rank);
  const bool is_in_place = from + (signature.kind == Kind::reduce_scatter ? own : 0) ==
                           to + (signature.kind == Kind::all_gather ? own : 0);
  if (!is_in_place && from < to + output_bytes() && to < from + input_bytes()) {
    fault("a collective's arrays overlap, but not as its in-place form does");
  }
}

void Collective::combine(std::span<const std::byte* const> inputs, std::size_t first,
                         std::byte* output) const {
  const std::size_t bytes = bytes_of(signature);
  if (signature.kind == Kind::broadcast) {
    std::memcpy(output, inputs[static_cast<std::size_t>(signature.root)], bytes);
  } else if (signature.kind == Kind::all_gather) {
    for (const std::byte* input : inputs)
      std::memcpy(std::exchange(output, output + bytes), input, bytes);
  } else {
    const std::size_t start = signature.kind == Kind::reduce_scatter
                                  ? signature.count * static_cast<std::size_t>(rank)
                                  : 0;
    with_type(signature.type, [&]<class T>(T /*type*/) {
      const auto input = [&](std::size_t turn) {
        return reinterpret_cast<const T*>(inputs[(first + turn) % inputs.size()]) + start;
      };
      T* sums = reinterpret_cast<T*>(output);
      std::copy_n(input(0), signature.count, sums);
      for (std::size_t turn = 1; turn < inputs.size(); ++turn) {
        std::transform(sums, sums + signature.count, input(turn), sums, std::plus<T>{});
      }
    });
  }
}

}  // namespace cuda_model
