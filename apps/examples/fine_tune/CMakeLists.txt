cmake_minimum_required(VERSION 3.25)
project(fine_tune LANGUAGES CXX)

if(NOT TARGET widegrad::widegrad)
  find_package(widegrad REQUIRED)
endif()

add_executable(fine_tune main.cpp)
target_link_libraries(fine_tune PRIVATE widegrad::widegrad)
