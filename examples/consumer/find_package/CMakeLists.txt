cmake_minimum_required(VERSION 3.22)
project(consumer CXX)

find_package(ddp 0.2 REQUIRED COMPONENTS eigen)
add_executable(main ../main.cpp)
target_link_libraries(main PRIVATE ddp::compiled ddp::eigen)
