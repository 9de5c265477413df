#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string_view>

#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"

namespace ddp {

/// Every failure of the library. The message names the rank, the parameter or the file.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The ranks of a job with `min_ranks` have changed. Let it leave the rank's function, which
/// `launch` then calls again with the new world.
class Regrouped : public Error {
 public:
  using Error::Error;
};

namespace detail {

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_joined(
    std::initializer_list<TextPart> parts) {
  throw Error{printable(join(parts))};
}

template <class... Parts>
[[noreturn, gnu::always_inline]] inline void throw_error(const Parts&... parts) {
  throw_joined({parts...});
}

}  // namespace detail
}  // namespace ddp

namespace ddp::detail {

/// Checks the option `name` of `owner`, which reads like "a sampler".
inline void require_at_least(std::int64_t least, std::int64_t value, std::string_view owner,
                             std::string_view name) {
  if (value < least)
    throw_error("for ", owner, ", '", name, "' must be at least ", least, ", not ", value);
}

}  // namespace ddp::detail
