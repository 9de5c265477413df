#pragma once

#include <concepts>
#include <memory>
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

}  // namespace ddp::detail
