#pragma once

#include <concepts>
#include <cstdlib>
#include <string>
#include <type_traits>

#include "ddp/detail/meta.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// What a rank runs. It fails by throwing, or by returning an exit status other than 0.
template <class Function>
concept RankFunction = std::invocable<Function&, World&> &&
                       detail::OneOf<std::invoke_result_t<Function&, World&>, void, int>;

namespace detail {

template <RankFunction Function>
int exit_status_of(Function& function, World& world) {
  if constexpr (std::is_void_v<std::invoke_result_t<Function&, World&>>) {
    function(world);
    return 0;
  } else {
    return function(world);
  }
}

inline std::string describe_exit_status(int rank, int status) {
  return concat("rank ", rank, " ended with status ", status);
}

/// The system keeps only the low byte of a status.
inline int as_exit_status(int status) {
  return status != 0 && static_cast<unsigned char>(status) == 0 ? EXIT_FAILURE : status;
}

/// For a job on one machine, where NCCL would listen on a public interface. Requires that this is
/// the process's only thread.
inline void keep_nccl_on_loopback() {
  ::setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace detail
}  // namespace ddp
