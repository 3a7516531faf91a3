target_sources(stored_test_objects PRIVATE cli/program.cpp)
target_compile_definitions(stored_test_objects PRIVATE WG_TESTS="${CMAKE_CURRENT_SOURCE_DIR}")

add_executable(own_trainer stored/own_trainer/main.cpp)
target_link_libraries(own_trainer PRIVATE widegrad widegrad_options)
target_compile_options(own_trainer PRIVATE -O0)
add_dependencies(stored_test widegrad_program own_trainer)
