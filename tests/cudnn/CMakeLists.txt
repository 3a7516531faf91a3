# Builds real cuDNN plans, kernels included, for GPUs that are not present. cuDNN insists on a driver to load the
# kernels into, so where there is none the test loads a mock: every function of the toolkit's stub, each failing
# as the stub's does, except those in mock_driver.cpp.
find_library(WG_CUDA_DRIVER_STUB cuda PATHS ${CUDAToolkit_LIBRARY_DIR}/stubs NO_DEFAULT_PATH)
if(NOT WG_CUDA_DRIVER_STUB)
  message(STATUS "Widegrad: no cudnn_test, because the CUDA toolkit lacks stubs/libcuda.so")
  return()
endif()
execute_process(COMMAND ${CMAKE_NM} --dynamic --defined-only ${WG_CUDA_DRIVER_STUB} OUTPUT_VARIABLE symbols
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "cu[A-Z][A-Za-z0-9_]*" symbols "${symbols}")
list(TRANSFORM symbols REPLACE ".+" "[[gnu::weak, gnu::alias(\"unavailable\")]] int \\0()")
list(JOIN symbols ";\n" declarations)
file(CONFIGURE OUTPUT stub_functions.cpp CONTENT
     "extern \"C\" {\nint unavailable() { return 34; }  // CUDA_ERROR_STUB_LIBRARY\n@declarations@;\n}\n")

add_library(widegrad_mock_driver SHARED mock_driver.cpp ${CMAKE_CURRENT_BINARY_DIR}/stub_functions.cpp)
target_compile_options(widegrad_mock_driver PRIVATE ${WG_CUDA_INCLUDE_FLAGS})
target_link_options(widegrad_mock_driver PRIVATE LINKER:-soname,libcuda.so.1)
set_target_properties(widegrad_mock_driver PROPERTIES NO_SONAME ON UNITY_BUILD OFF
                                                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_library(cudnn_test_objects OBJECT description.cpp plans_test.cpp)
target_link_libraries(cudnn_test_objects PRIVATE widegrad_test_options)
target_compile_definitions(cudnn_test_objects PRIVATE WG_MOCK_DRIVER="$<TARGET_FILE:widegrad_mock_driver>"
                                                      WG_CUDA_DOCS="${PROJECT_SOURCE_DIR}/kernels/README.md")
target_compile_options(cudnn_test_objects PRIVATE ${WG_CUDA_INCLUDE_FLAGS})
wg_test_program(cudnn_test cudnn_test_objects "widegrad;${WG_CUDNN_LIBRARY}")
add_dependencies(cudnn_test widegrad_mock_driver)
set_tests_properties(cudnn_test PROPERTIES LABELS toolchain)
