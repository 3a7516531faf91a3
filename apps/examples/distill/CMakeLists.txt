cmake_minimum_required(VERSION 3.25)
project(distill LANGUAGES CXX)

if(NOT TARGET widegrad::widegrad)
  find_package(widegrad REQUIRED)
endif()

add_executable(distill main.cpp)
target_link_libraries(distill PRIVATE widegrad::widegrad)
