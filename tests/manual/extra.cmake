# Each C++ block of the manual that quotes no other file is in this folder, word for word: tests/package/check_docs.py
# sees to that. A block is a promise to users, so it stays here when the manual drops it.
target_compile_definitions(manual_test_objects PRIVATE WG_TESTS="${CMAKE_CURRENT_SOURCE_DIR}")

add_executable(head_count manual/head_count/main.cpp)
target_link_libraries(head_count PRIVATE widegrad_engine widegrad_options)
target_compile_options(head_count PRIVATE -O0)
set_target_properties(head_count PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_test(NAME manual_head_count COMMAND head_count)
set_tests_properties(manual_head_count PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES= TIMEOUT 300)
