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

# So is the one file that uses CUTLASS, whose instructions only sm_90a has.
if(WG_WITH_CUTLASS)
  add_library(widegrad_cutlass OBJECT cutlass/gated_product.cu)
  target_include_directories(widegrad_cutlass SYSTEM PRIVATE ${WG_CUTLASS_INCLUDE})
  target_compile_definitions(widegrad_cutlass PRIVATE NDEBUG)  # an assertion's call would stall the tensor cores
  target_compile_options(widegrad_cutlass PRIVATE -gencode=arch=compute_90a,code=sm_90a -Xptxas=--warn-on-spills)
  set_target_properties(widegrad_cutlass PROPERTIES CUDA_ARCHITECTURES OFF)
elseif(WG_WITH_CUDA)
  add_library(widegrad_cutlass OBJECT cutlass/absent.cpp)
endif()
if(WG_WITH_CUDA)
  target_link_libraries(widegrad_cutlass PRIVATE widegrad_options)
endif()
