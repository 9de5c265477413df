#pragma once

#include <concepts>
#include <optional>
#include <type_traits>
#include <utility>

namespace ddp::detail {

/// Returns `function()`, which is called from within `scope`: that gets a callable without a
/// result.
template <std::invocable Function>
std::invoke_result_t<Function&> result_within(Function& function, const auto& scope) {
  using Result = std::invoke_result_t<Function&>;
  if constexpr (std::is_void_v<Result>) {
    scope([&] { function(); });
  } else {
    struct Box {
      Result result;  // NOLINT(*-ref-data-members): it may be a reference.
    };
    std::optional<Box> box;
    scope([&] { box.emplace(Box{function()}); });
    return std::forward<Result>(box.value().result);  // NOLINT(*-optional-access)
  }
}

}  // namespace ddp::detail
