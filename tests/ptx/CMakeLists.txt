# The build itself warns when any kernel spills, on any architecture. This test compiles the few files that move
# most of a step's bytes once more, to PTX, assembles them for an H100, and looks closer.
set(files activation norm reduce softmax)
list(TRANSFORM files REPLACE ".+" "${PROJECT_SOURCE_DIR}/kernels/cuda/\\0.cu")
wg_joined_source(${CMAKE_CURRENT_BINARY_DIR}/hot_kernels.cu ${files} ${PROJECT_SOURCE_DIR}/optim/adamw.cu)
add_library(widegrad_ptx OBJECT ${CMAKE_CURRENT_BINARY_DIR}/hot_kernels.cu)
target_link_libraries(widegrad_ptx PRIVATE widegrad_options)
set_target_properties(widegrad_ptx PROPERTIES CUDA_PTX_COMPILATION ON CUDA_ARCHITECTURES 80-virtual
                                              UNITY_BUILD OFF)

add_test(NAME ptx_test COMMAND ${CMAKE_COMMAND} "-DFILES=$<TARGET_OBJECTS:widegrad_ptx>"
                               -DPTXAS=${CUDAToolkit_BIN_DIR}/ptxas -P ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
set_tests_properties(ptx_test PROPERTIES LABELS toolchain)
