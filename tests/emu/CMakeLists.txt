# widegrad_emu is both libraries with its .cu files compiled as C++, and with the doubles in this folder in
# place of NVIDIA's libraries. docs/gpu-testing.md explains it.

add_library(widegrad_emu_options INTERFACE)
target_include_directories(widegrad_emu_options INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_options(widegrad_emu_options INTERFACE ${WG_CUDA_INCLUDE_FLAGS} -fno-strict-aliasing)
target_link_libraries(widegrad_emu_options INTERFACE widegrad_options)

# wg_emulated_sources(TARGET FILE...) adds .cu files to TARGET, compiled for emulation. Each one is included
# from a generated .cpp file, so that another target can still give the same file to nvcc.
function(wg_emulated_sources target)
  set(flags -O1 -Wno-unknown-pragmas -fno-strict-aliasing ${WG_CUDA_INCLUDE_FLAGS} -I${PROJECT_SOURCE_DIR})
  if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
    # A GPU faults on a misaligned access, where a CPU mostly does not.
    list(APPEND flags -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  endif()
  foreach(file IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH file NORMALIZE)
    cmake_path(RELATIVE_PATH file BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    set(wrapper ${PROJECT_BINARY_DIR}/emulated/${file}.cpp)
    file(CONFIGURE OUTPUT ${wrapper} CONTENT
         "#define WG_EMULATED_CUDA\n#include \"tests/emu/shim.h\"\n#include \"${file}\"\n")
    target_sources(${target} PRIVATE ${wrapper})
    set_source_files_properties(${wrapper} TARGET_DIRECTORY ${target}
                                PROPERTIES COMPILE_OPTIONS "${flags}" SKIP_UNITY_BUILD_INCLUSION ON)
  endforeach()
endfunction()

file(GLOB doubles CONFIGURE_DEPENDS *.cpp)
add_library(widegrad_emu_doubles OBJECT ${doubles})
target_link_libraries(widegrad_emu_doubles PRIVATE widegrad_emu_options)
target_compile_options(widegrad_emu_doubles PRIVATE -O1)
set_source_files_properties(gemm.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(executor.cpp fiber.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all"
                                                              SKIP_UNITY_BUILD_INCLUSION ON)

get_property(cli_objects GLOBAL PROPERTY WG_CLI_OBJECTS)
get_property(cli_libraries GLOBAL PROPERTY WG_CLI_LIBRARIES)
add_library(widegrad_emu SHARED ${WG_HOST_OBJECTS} ${cli_objects} $<TARGET_OBJECTS:widegrad_emu_doubles>)
wg_emulated_sources(widegrad_emu ${WG_DEVICE_SOURCES})
target_link_libraries(widegrad_emu PUBLIC fmt::fmt PRIVATE widegrad_options ${WG_HOST_LIBRARIES} ${cli_libraries})
target_include_directories(widegrad_emu PUBLIC ${WG_INCLUDE})
target_compile_features(widegrad_emu INTERFACE cxx_std_20)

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
