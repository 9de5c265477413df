// Without CMake or Bazel, this file is the compiled core. Compile it once, and compile it and every
// other file of the program with -DDDP_SEPARATE_COMPILATION.
#include <ddp/src.hpp>
