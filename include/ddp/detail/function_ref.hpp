#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

namespace ddp::detail {

template <class Signature>
class FunctionRef;

/// A reference to a callable, which must outlive it. Unlike `std::function` it never allocates.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <std::invocable<Arguments...> Callable>
    requires(!std::same_as<Callable, FunctionRef>)
  FunctionRef(const Callable& callable)  // NOLINT(google-explicit-constructor)
      : callable_{std::addressof(callable)},
        call_{[](const void* erased, Arguments... arguments) -> Result {
          return (*static_cast<const Callable*>(erased))(std::forward<Arguments>(arguments)...);
        }} {}

  Result operator()(Arguments... arguments) const {
    return call_(callable_, std::forward<Arguments>(arguments)...);
  }

 private:
  const void* callable_;
  Result (*call_)(const void*, Arguments...);
};

/// Calls `scope` with a void callable that runs `function`, and returns the function's result.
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
