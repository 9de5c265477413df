/// The release, as macros so that `#if` can test it. CMake and tools/release read it here.
#pragma once

// NOLINTBEGIN(*-macro-usage)
#define DDP_VERSION_MAJOR 0
#define DDP_VERSION_MINOR 2
#define DDP_VERSION_PATCH 0
// NOLINTEND(*-macro-usage)
