wg_layer(kernels FOLDERS cpu LIBRARIES wg::highway OpenMP::OpenMP_CXX)
set_source_files_properties(cpu/simd.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # it includes itself
# Otherwise a loop that chooses between two floats does not vectorise before AVX-512.
set_source_files_properties(cpu/simd.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
# The sanitizer presets do not optimise, to build quickly, but unoptimised vector loops are too slow to test.
target_compile_options(widegrad_kernels PRIVATE $<$<CONFIG:None>:-O1>)

# cudnn-frontend only describes graphs, so optimising it would cost build time and gain nothing. It is apart
# from the layer because tests/emu replaces it.
if(WG_WITH_CUDA)
  add_library(widegrad_cudnn OBJECT cudnn/graph.cpp)
  target_include_directories(widegrad_cudnn SYSTEM PRIVATE ${WG_CUDNN_FRONTEND_INCLUDE})
  target_compile_options(widegrad_cudnn PRIVATE ${WG_CUDA_INCLUDE_FLAGS} -O0 -g0 -fno-sanitize=all
                                                -fvisibility-inlines-hidden)
endif()
