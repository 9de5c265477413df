#pragma once

#include "ddp/error.hpp"

namespace ddp::detail {

#if defined(DDP_SEPARATE_COMPILATION)
// NOLINTNEXTLINE(misc-definitions-in-headers)
bool link_the_compiled_core_and_build_it_with(Containers /*containers*/,
                                              const std::string* /*strings*/) noexcept {
  return true;
}
#endif

DDP_DECL void throw_joined(std::initializer_list<TextPart> parts) {
  throw Error{printable(join(parts))};
}

DDP_DECL void require_at_least(std::int64_t least, std::int64_t value, std::string_view owner,
                               std::string_view name) {
  if (value < least)
    throw_error("for ", owner, ", '", name, "' must be at least ", least, ", not ", value);
}

}  // namespace ddp::detail
