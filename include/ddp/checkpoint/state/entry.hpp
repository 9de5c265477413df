#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/format/section.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/model/shape.hpp"

namespace ddp::detail {

/// How a tensor is spread over the ranks.
enum class Spread : std::uint8_t {
  /// The trainer keeps it alike on all.
  replicated,
  /// The user promises that it is alike on all, which a save checks.
  promised_alike,
  /// All have it, and rank 0's counts.
  from_first_rank,
  /// Each has a piece, and the pieces make up the whole.
  sharded,
  /// Each has its own, under a name of its own.
  per_rank,
};

/// Consecutive elements of a tensor, in its storage order.
struct Piece {
  std::byte* data = nullptr;
  std::int64_t start = 0;
  std::int64_t size = 0;
  MemorySpace space{};
};

/// One tensor of a job's state, as one rank has it. Its memory may last only for the visit.
struct Entry {
  Section section = Section::extras;
  std::string name{};
  DataType type{};
  Shape shape{};
  Order order = Order::row_major;
  Spread spread = Spread::promised_alike;
  Piece piece{};
  /// The other names of a tied tensor.
  std::span<const std::string> aliases{};
  /// For a vector, which takes the length that was saved. It returns the new address.
  std::optional<FunctionRef<std::byte*(std::size_t length)>> resize{};
  /// A scratch value that steers the visit, and so is read while a load only checks.
  bool is_read_early = false;
  /// Whether a load leaves it alone if it was not saved.
  bool is_optional = false;

  /// A type that the format lacks, such as `long double`, is stored as a further dimension of
  /// bytes.
  [[nodiscard]] StoredTensor as_stored() const {
    StoredTensor tensor{name,
                        std::string{dtype_of(type)},
                        {shape.extents().begin(), shape.extents().end()},
                        shape.size() * type.bytes};
    if (tensor.dtype.empty()) {
      tensor.dtype = "U8";
      tensor.shape.push_back(type.bytes);
    }
    return tensor;
  }
};

inline constexpr std::string_view rank_mark = "@rank";

}  // namespace ddp::detail
