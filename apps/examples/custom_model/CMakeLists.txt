cmake_minimum_required(VERSION 3.25)
project(custom_model LANGUAGES CXX)

if(NOT TARGET widegrad::widegrad)
  find_package(widegrad REQUIRED)
endif()

add_executable(custom_model main.cpp)
target_link_libraries(custom_model PRIVATE widegrad::cli)
