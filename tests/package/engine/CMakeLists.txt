cmake_minimum_required(VERSION 3.25)
project(engine LANGUAGES CXX)

if(WIDEGRAD_URL)
  set(WIDEGRAD_APPS OFF)
  include(FetchContent)
  FetchContent_Declare(widegrad GIT_REPOSITORY ${WIDEGRAD_URL} GIT_TAG main)
  FetchContent_MakeAvailable(widegrad)
else()
  find_package(widegrad 0.2 REQUIRED)
endif()

add_executable(engine main.cpp)
target_link_libraries(engine PRIVATE widegrad::engine)

# A program with kernels of its own needs no more.
widegrad_kernel_sources(engine halve.cu)
