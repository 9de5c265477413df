/// MPI's C interface. Its C++ bindings, which the standard has dropped, would need another library.
#pragma once

#if !defined(OMPI_SKIP_MPICXX)
#define OMPI_SKIP_MPICXX 1  // NOLINT(cppcoreguidelines-macro-usage)
#endif
#if !defined(MPICH_SKIP_MPICXX)
#define MPICH_SKIP_MPICXX 1  // NOLINT(cppcoreguidelines-macro-usage)
#endif

#include <array>
#include <string_view>

#include <mpi.h>

#include "ddp/error.hpp"

static_assert(MPI_VERSION >= 3, "ddp: Mpi needs the non-blocking collectives of MPI 3.");

namespace ddp::detail {

inline void check_mpi(int result) {
  if (result == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING + 1> text{};
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  throw_error("MPI: ", std::string_view{text.data()});
}

/// `query` is `MPI_Initialized` or the like.
inline int ask_mpi(int (*query)(int*)) {
  int answer = 0;
  check_mpi(query(&answer));
  return answer;
}

}  // namespace ddp::detail
