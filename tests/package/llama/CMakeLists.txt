# For tools/consumer_check: the Llama example as a project of its own, on an installed ddp.
cmake_minimum_required(VERSION 3.22)
project(llama CXX)

find_package(ddp 0.2 REQUIRED COMPONENTS eigen torch)
find_path(CLI11_INCLUDE_DIR CLI/CLI.hpp REQUIRED)
find_path(JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED)

file(GLOB sources examples/*/*.cpp)
foreach(program compiled header_only)
  add_executable(${program} ${sources})
  target_include_directories(${program} PRIVATE . ${CLI11_INCLUDE_DIR} ${JSON_INCLUDE_DIR})
  target_link_libraries(${program} PRIVATE ddp::eigen ddp::torch)
endforeach()
target_link_libraries(compiled PRIVATE ddp::compiled)
