# widegrad_emu_engine is the engine with its .cu files compiled as C++, and with the doubles in this folder in place of
# NVIDIA's libraries. widegrad_emu is apps and the command on top of it. README.md explains them.

add_library(widegrad_emu_options INTERFACE)
target_include_directories(widegrad_emu_options INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_options(widegrad_emu_options INTERFACE ${WG_CUDA_INCLUDE_FLAGS} -fno-strict-aliasing)
target_link_libraries(widegrad_emu_options INTERFACE widegrad_options)

# wg_emulated_sources(TARGET FILE...) adds .cu files to TARGET, compiled for emulation. They are included
# from one generated .cpp file, so that another target can still give the same files to nvcc.
function(wg_emulated_sources target)
  set(flags -DWG_EMULATED_CUDA -O1 -Wno-unknown-pragmas -fno-strict-aliasing ${WG_CUDA_INCLUDE_FLAGS} -I${PROJECT_SOURCE_DIR})
  if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
    # A GPU faults on a misaligned access, where a CPU mostly does not.
    list(APPEND flags -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  endif()
  set(files tests/emu/shim.h)
  foreach(file IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH file NORMALIZE)
    cmake_path(RELATIVE_PATH file BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    list(APPEND files ${file})
  endforeach()
  set(wrapper ${PROJECT_BINARY_DIR}/emulated/${target}.cpp)
  wg_joined_source(${wrapper} ${files})
  target_sources(${target} PRIVATE ${wrapper})
  set_source_files_properties(${wrapper} TARGET_DIRECTORY ${target}
                              PROPERTIES COMPILE_OPTIONS "${flags}" SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

file(GLOB doubles CONFIGURE_DEPENDS *.cpp)
add_library(widegrad_emu_doubles OBJECT ${doubles})
target_link_libraries(widegrad_emu_doubles PRIVATE widegrad_emu_options)
target_compile_options(widegrad_emu_doubles PRIVATE -O1)
set_source_files_properties(gemm.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(executor.cpp fiber.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all"
                                                              SKIP_UNITY_BUILD_INCLUSION ON)

add_library(widegrad_emu_engine SHARED $<TARGET_OBJECTS:widegrad_emu_doubles>)
wg_link_parts(widegrad_emu_engine ENGINE)
wg_emulated_sources(widegrad_emu_engine ${WG_DEVICE_SOURCES} gated_product.cu)
target_link_libraries(widegrad_emu_engine PRIVATE widegrad_options)

add_library(widegrad_emu SHARED)
wg_link_parts(widegrad_emu APPS CLI)
target_link_libraries(widegrad_emu PUBLIC widegrad_emu_engine)

# The `widegrad` command on emulated GPUs.
add_executable(widegrad-emu ${PROJECT_SOURCE_DIR}/apps/cli/program/widegrad.cpp)
target_link_libraries(widegrad-emu PRIVATE widegrad_emu)
set_target_properties(widegrad-emu PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# Tests of the emulator itself.
file(GLOB tests CONFIGURE_DEPENDS tests/*.cpp)
file(GLOB kernel_tests CONFIGURE_DEPENDS tests/*.cu)
add_library(emu_test_objects OBJECT ${tests})
wg_emulated_sources(emu_test_objects ${kernel_tests})
target_link_libraries(emu_test_objects PRIVATE widegrad_test_options widegrad_emu_options)
wg_test_program(emu_test emu_test_objects widegrad_emu)

# The dry run, as a program and as the budgets that hold its counts.
add_library(widegrad_dry_run OBJECT dry_run/dry_run.cpp)
target_link_libraries(widegrad_dry_run PRIVATE widegrad_test_options widegrad_emu_options)
add_executable(widegrad-dry-run dry_run/main.cpp)
target_link_libraries(widegrad-dry-run PRIVATE widegrad_dry_run widegrad_emu widegrad_emu_options)
target_compile_options(widegrad-dry-run PRIVATE -O0)
set_target_properties(widegrad-dry-run PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_library(dry_run_test_objects OBJECT dry_run/budget_test.cpp dry_run/sharding_test.cpp)
target_link_libraries(dry_run_test_objects PRIVATE widegrad_test_options)
wg_test_program(dry_run_test dry_run_test_objects "widegrad_dry_run;widegrad_emu")
