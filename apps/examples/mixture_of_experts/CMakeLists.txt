cmake_minimum_required(VERSION 3.25)
project(mixture_of_experts LANGUAGES CXX)

if(NOT TARGET widegrad::widegrad)
  find_package(widegrad REQUIRED)
endif()

add_executable(mixture_of_experts main.cpp)
target_link_libraries(mixture_of_experts PRIVATE widegrad::cli)
