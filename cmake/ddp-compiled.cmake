# The compiled core. It is built from the headers where ddp is used, with that project's compiler and
# flags, so that the installed package holds no binary. Nothing is built unless a target links it.

# Defines the static library TARGET from the .ipp files below the folder INCLUDE. For the LANGUAGE
# CXX there is one source for each top-level folder, as in bazel/compiled.bzl. For CUDA there is one
# for each file.
function(ddp_add_core_library target language include)
  file(GLOB_RECURSE files RELATIVE "${include}" CONFIGURE_DEPENDS "${include}/ddp/*.ipp")
  if(language MATCHES "CUDA")
    list(FILTER files INCLUDE REGEX "^ddp/(device/cuda/|impl/nccl)")
  else()
    list(FILTER files EXCLUDE REGEX "^ddp/(device/cuda/|impl/nccl)")
  endif()

  set(sources "")
  foreach(file IN LISTS files)
    if(language MATCHES "CUDA")
      string(REGEX REPLACE "^.*/(.*)[.]ipp$" "\\1.cu" source ${file})
    else()
      string(REGEX REPLACE "^ddp/([^/]*)/.*$" "\\1.cpp" source ${file})
    endif()
    list(APPEND sources ${source})
    string(APPEND text_${source} "#include \"${file}\"\n")
  endforeach()
  list(REMOVE_DUPLICATES sources)

  add_library(${target} STATIC EXCLUDE_FROM_ALL)
  foreach(source IN LISTS sources)
    set(path "${CMAKE_CURRENT_BINARY_DIR}/ddp_core/${source}")
    file(CONFIGURE OUTPUT "${path}" CONTENT "${text_${source}}" @ONLY)
    target_sources(${target} PRIVATE "${path}")
  endforeach()
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON DDP_INCLUDE "${include}")

  # The first flag lets position-independent functions be inlined into each other. With the second,
  # a program that links with --gc-sections keeps only the functions that it calls.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition;-ffunction-sections>")
  # CMake does not optimise without a build type, and the kernels are in this library.
  if(NOT CMAKE_${language}_FLAGS MATCHES "(^|[ =,])-O")
    target_compile_options(${target} PRIVATE $<$<CONFIG:>:-O2>)
  endif()
endfunction()

# ddp_add_compiled(INCLUDE [GLOBAL]) defines ddp::compiled. It is an imported target and no alias, so
# that a project can export a library of its own that links it.
function(ddp_add_compiled include)
  if(NOT TARGET ddp_compiled)
    ddp_add_core_library(ddp_compiled CXX "${include}")
    target_compile_definitions(ddp_compiled PUBLIC DDP_SEPARATE_COMPILATION)
    target_link_libraries(ddp_compiled PUBLIC ddp::ddp)
  endif()
  if(NOT TARGET ddp::compiled)
    add_library(ddp::compiled INTERFACE IMPORTED ${ARGN})
    target_link_libraries(ddp::compiled INTERFACE ddp_compiled)
  endif()
endfunction()
