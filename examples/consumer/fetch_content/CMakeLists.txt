cmake_minimum_required(VERSION 3.22)
project(consumer CXX)

include(FetchContent)
set(DDP_COMPONENTS eigen)
FetchContent_Declare(ddp GIT_REPOSITORY ${DDP_URL} GIT_TAG ${DDP_COMMIT})
FetchContent_MakeAvailable(ddp)
add_executable(main ../main.cpp)
target_link_libraries(main PRIVATE ddp::compiled ddp::eigen)

# This target builds the same program header-only, which takes much longer after each change.
add_executable(header_only ../main.cpp)
target_link_libraries(header_only PRIVATE ddp::ddp ddp::eigen)
