/// Makes a program fail to link, with a name that says why, if it lacks the compiled core, or if
/// that was built with another layout of the standard library's classes. The second would crash.
#pragma once

#include <string>

#if defined(DDP_SEPARATE_COMPILATION)
namespace ddp::detail {

// NOLINTBEGIN(readability-identifier-naming): the linker's message shows these names.
#if defined(_GLIBCXX_DEBUG)
struct GLIBCXX_DEBUG {};
using Containers = GLIBCXX_DEBUG;
#else
struct no_GLIBCXX_DEBUG {};
using Containers = no_GLIBCXX_DEBUG;
#endif
// NOLINTEND(readability-identifier-naming)

/// The second type's name tells the standard libraries and their ABIs apart.
bool link_the_compiled_core_and_build_it_with(Containers /*containers*/,
                                              const std::string* /*strings*/) noexcept;

[[maybe_unused]] static const bool has_compiled_core =
    link_the_compiled_core_and_build_it_with({}, nullptr);

}  // namespace ddp::detail
#endif
