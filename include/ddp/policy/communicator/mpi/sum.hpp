#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "ddp/detail/data_type.hpp"
#include "ddp/device/cpu/sum.hpp"
#include "ddp/half.hpp"
#include "ddp/policy/communicator/mpi/api.hpp"

namespace ddp::detail {

/// How MPI adds numbers of one type.
struct MpiSum {
  MPI_Datatype type;
  MPI_Op operation;

  /// Requires a `Summable` type. Integers are added without sign, so that they wrap around.
  static MpiSum of(DataType type) {
    if (type == data_type_of<bfloat16>()) return of_narrow<bfloat16>();
    if (type == data_type_of<float16>()) return of_narrow<float16>();
    const bool is_wide = type.bytes == 8;
    if (type.kind == DataType::Kind::floating_point)
      return {is_wide ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM};
    return {is_wide ? MPI_UINT64_T : MPI_UINT32_T, MPI_SUM};
  }

 private:
  /// MPI has no 16-bit floats. Each addition is rounded, as in NCCL.
  template <Narrow T>
  static MpiSum of_narrow() {
    static const MpiSum sum = [] {
      MpiSum made{MPI_UINT16_T, MPI_OP_NULL};
      check_mpi(MPI_Op_create(add<T>, /*commute=*/1, &made.operation));
      return made;
    }();
    return sum;
  }

  template <Narrow T>
  static void add(void* term, void* total, int* count,
                  MPI_Datatype* /*type*/) {  // NOLINT(*-non-const-parameter): MPI's signature.
    const std::array arrays{static_cast<std::byte*>(term), static_cast<std::byte*>(total)};
    sum_arrays<T>({arrays, std::span{arrays}.last(1), static_cast<std::size_t>(*count)});
  }
};

}  // namespace ddp::detail
