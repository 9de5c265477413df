#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string_view>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/core_check.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"

namespace ddp {

/// The exception that the library throws. Its message names the rank, the parameter or the file.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Signals that the ranks of an elastic job have changed. Let it propagate out of the rank's
/// function, which `launch` then calls again with the new world.
class Regrouped : public Error {
 public:
  using Error::Error;
};

namespace detail {

[[noreturn, gnu::cold]] DDP_DECL void throw_joined(std::initializer_list<TextPart> parts);

/// Throws an `Error` whose message is the parts, joined as by `concat`.
template <class... Parts>
[[noreturn, gnu::always_inline]] inline void throw_error(const Parts&... parts) {
  throw_joined({parts...});
}

/// Throws if the option `name` is below `least`. `owner` reads like "a sampler".
DDP_DECL void require_at_least(std::int64_t least, std::int64_t value, std::string_view owner,
                               std::string_view name);

}  // namespace detail
}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/detail/impl/error.ipp"
#endif
