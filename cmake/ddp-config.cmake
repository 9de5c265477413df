# What find_package(ddp COMPONENTS ...) runs.
include(CMakeFindDependencyMacro)
find_dependency(Threads)

include("${CMAKE_CURRENT_LIST_DIR}/ddp-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/ddp-compiled.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/ddp-components.cmake")

get_target_property(ddp_include ddp::ddp INTERFACE_INCLUDE_DIRECTORIES)
ddp_add_compiled("${ddp_include}")

foreach(ddp_component IN LISTS ddp_FIND_COMPONENTS)
  ddp_add_component(${ddp_component})
  if(ddp_FIND_REQUIRED_${ddp_component} AND NOT ddp_${ddp_component}_FOUND)
    set(ddp_FOUND FALSE)
    set(ddp_NOT_FOUND_MESSAGE "${ddp_${ddp_component}_NOT_FOUND_MESSAGE}")
  endif()
endforeach()
