cmake_minimum_required(VERSION 3.25)
project(stateful_layers LANGUAGES CXX)

if(NOT TARGET widegrad::widegrad)
  find_package(widegrad REQUIRED)
endif()

add_executable(stateful_layers main.cpp)
target_link_libraries(stateful_layers PRIVATE widegrad::cli)
