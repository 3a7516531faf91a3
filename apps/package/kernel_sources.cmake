# widegrad_kernel_sources(TARGET FILE.cu...) adds files with kernels of their own to a target. nvcc compiles
# them, for Widegrad's architectures, if Widegrad has its CUDA backend and there is an nvcc. Otherwise they are
# compiled as C++ and serve the CPU only. It is a macro because it may enable a language: call it outside any
# function.
macro(widegrad_kernel_sources target)
  get_target_property(_wg_architectures widegrad::engine WIDEGRAD_CUDA_ARCHITECTURES)
  if(_wg_architectures)
    include(CheckLanguage)
    check_language(CUDA)
  endif()
  if(_wg_architectures AND CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${_wg_architectures}")
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr>")
  else()
    set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  endif()
  target_sources(${target} PRIVATE ${ARGN})
endmacro()
