#pragma once

#include <concepts>
#include <string>
#include <type_traits>

#include "ddp/detail/meta.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// The function that a rank runs. It fails by throwing, or by returning a status other than 0.
template <class Function>
concept RankFunction =
    std::invocable<Function&, World&> && OneOf<std::invoke_result_t<Function&, World&>, void, int>;

/// A `RankFunction` with its type erased. It returns an exit status.
using RankBody = FunctionRef<int(World&)>;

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

}  // namespace ddp::detail
