cmake_minimum_required(VERSION 3.25)
project(widegrad VERSION 0.2.0 LANGUAGES CXX
        DESCRIPTION "A small C++20/CUDA framework for training GPT-style models")

set(WIDEGRAD_CUDA AUTO CACHE STRING "Build the CUDA backend: AUTO, ON or OFF")
option(WIDEGRAD_CUTLASS "Build the gated products for Hopper, with CUTLASS from pip" ON)
option(WIDEGRAD_APPS "Build widegrad::widegrad, and not only widegrad::engine" ON)
option(WIDEGRAD_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(WIDEGRAD_PROGRAM "Build the widegrad command, and install it with the library" ${PROJECT_IS_TOP_LEVEL})
option(WIDEGRAD_TABLES "Read CSV and Parquet, with Apache Arrow from pip" ${PROJECT_IS_TOP_LEVEL})
option(WIDEGRAD_WERROR "Treat warnings as errors" OFF)
option(WIDEGRAD_DEMO "Optimise fully only the kernels and the optimizer, to build sooner" OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Here and not in a preset, so that a project that pulls Widegrad in gets the build that is tested.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 32)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(NOT WIDEGRAD_APPS)
  set(WIDEGRAD_TESTS OFF)
  set(WIDEGRAD_PROGRAM OFF)
elseif(WIDEGRAD_TESTS)
  set(WIDEGRAD_PROGRAM ON)
  enable_testing()
endif()

include(third_party/dependencies.cmake)

# Headers sit beside their sources; these links let them be included as <widegrad/FOLDER/NAME.h>.
set(WG_ENGINE_LAYERS core kernels autograd nn dist optim)
set(WG_INCLUDE ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${WG_INCLUDE}/widegrad)
foreach(layer IN LISTS WG_ENGINE_LAYERS ITEMS apps)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${layer} ${WG_INCLUDE}/widegrad/${layer} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/apps/widegrad.h ${WG_INCLUDE}/widegrad/widegrad.h SYMBOLIC)
configure_file(core/config.h.in ${WG_INCLUDE}/widegrad/config.h)

# Flags for the project's own code. Users of the library never see them.
add_library(widegrad_options INTERFACE)
target_include_directories(widegrad_options INTERFACE ${WG_INCLUDE})
target_link_libraries(widegrad_options INTERFACE fmt::fmt)
set(wg_warnings -w)
if(PROJECT_IS_TOP_LEVEL)
  # g++ takes the .cpp files of a unity build for headers, where subobject-linkage would matter.
  set(wg_warnings -Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wno-subobject-linkage)
endif()
# A project that pulls Widegrad in and names no build type still gets optimised kernels.
set(wg_cxx_flags ${wg_warnings} -fno-math-errno -fno-semantic-interposition $<$<CONFIG:>:-O3>
                 $<$<BOOL:${WIDEGRAD_WERROR}>:-Werror>)
# Behind nvcc, g++ can report overflows in fmt that are not there.
set(wg_cuda_flags -std=c++20 --expt-relaxed-constexpr -Xcompiler=-Wno-stringop-overflow,-fno-math-errno
                  $<$<BOOL:${WIDEGRAD_WERROR}>:-Werror=all-warnings>)
target_compile_options(widegrad_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${wg_cxx_flags}>"
                                                  "$<$<COMPILE_LANGUAGE:CUDA>:${wg_cuda_flags}>")

# wg_layer(NAME [PART_OF CLI] [FOLDERS ...] [LIBRARIES ...]) makes the object library widegrad_NAME from the .cpp files
# of this folder and FOLDERS, and those in cuda/ when that backend is built. It is part of the ENGINE, or under apps/
# of APPS.
# A .cu file beside them serves both devices and is plain C++ in a CPU-only build. With CUDA, every .cu file
# goes to widegrad_device instead, which is the part that tests/emu compiles a second time.
function(wg_layer name)
  cmake_parse_arguments(arg "" PART_OF "FOLDERS;LIBRARIES" PART_OF ${WG_PART} ${ARGN})
  list(TRANSFORM arg_FOLDERS APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp ${arg_FOLDERS})
  file(GLOB portable CONFIGURE_DEPENDS *.cu)
  add_library(widegrad_${name} OBJECT ${sources})
  target_link_libraries(widegrad_${name} PRIVATE widegrad_options ${arg_LIBRARIES})
  if(WIDEGRAD_DEMO AND NOT name MATCHES "kernels|optim")
    target_compile_options(widegrad_${name} PRIVATE -Og)
  endif()
  set_property(GLOBAL APPEND PROPERTY WG_${arg_PART_OF}_OBJECTS $<TARGET_OBJECTS:widegrad_${name}>)
  set_property(GLOBAL APPEND PROPERTY WG_${arg_PART_OF}_LIBRARIES ${arg_LIBRARIES})
  if(WG_WITH_CUDA)
    file(GLOB host CONFIGURE_DEPENDS cuda/*.cpp)
    file(GLOB device CONFIGURE_DEPENDS cuda/*.cu)
    target_sources(widegrad_${name} PRIVATE ${host})
    if(host)
      target_compile_options(widegrad_${name} PRIVATE ${WG_CUDA_INCLUDE_FLAGS})
    endif()
    set_property(GLOBAL APPEND PROPERTY WG_DEVICE_SOURCES ${portable} ${device})
  elseif(portable)
    target_sources(widegrad_${name} PRIVATE ${portable})
    set_source_files_properties(${portable} PROPERTIES LANGUAGE CXX)
  endif()
endfunction()

# wg_link_parts(TARGET PART...) gives a shared library the layers of those parts, and what they link.
function(wg_link_parts target)
  foreach(part IN LISTS ARGN)
    get_property(objects GLOBAL PROPERTY WG_${part}_OBJECTS)
    get_property(libraries GLOBAL PROPERTY WG_${part}_LIBRARIES)
    target_sources(${target} PRIVATE ${objects})
    target_link_libraries(${target} PRIVATE ${libraries})
  endforeach()
  target_link_libraries(${target} PUBLIC fmt::fmt)
  target_link_options(${target} PRIVATE LINKER:--no-undefined)
  target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${WG_INCLUDE}>)
  target_compile_features(${target} INTERFACE cxx_std_20)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()

# wg_library(TARGET NAME PART) makes a shared library the one that users link as widegrad::NAME.
function(wg_library target name part)
  add_library(widegrad::${name} ALIAS ${target})
  wg_link_parts(${target} ${part})
  # Programs are rebuilt for each release, so each has a soname of its own.
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} VERSION ${widegrad_VERSION}
                                             SOVERSION ${widegrad_VERSION_MAJOR}.${widegrad_VERSION_MINOR})
  if(NOT PROJECT_IS_TOP_LEVEL)
    set_target_properties(${target} PROPERTIES SYSTEM ON)
  endif()
endfunction()

# wg_joined_source(FILE SOURCE...) writes a file that includes all of the sources. Most of the time that a .cu file
# takes goes into the headers that they share, and CMake's unity build leaves such files out.
function(wg_joined_source file)
  list(TRANSFORM ARGN REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE includes)
  string(CONCAT includes ${includes})
  file(CONFIGURE OUTPUT ${file} CONTENT "${includes}")
endfunction()

set(WG_PART ENGINE)
foreach(layer IN LISTS WG_ENGINE_LAYERS)
  add_subdirectory(${layer})
endforeach()
add_library(widegrad_engine SHARED)
wg_library(widegrad_engine engine ENGINE)

get_property(WG_DEVICE_SOURCES GLOBAL PROPERTY WG_DEVICE_SOURCES)
if(WG_WITH_CUDA)
  set(device_sources ${WG_DEVICE_SOURCES})
  if(CMAKE_BUILD_TYPE STREQUAL None)
    # The sanitizer presets run the emulated kernels, and need these only to link.
    set(device_sources ${PROJECT_BINARY_DIR}/all_kernels.cu)
    wg_joined_source(${device_sources} ${WG_DEVICE_SOURCES})
  endif()
  add_library(widegrad_device OBJECT ${device_sources})
  target_link_libraries(widegrad_device PRIVATE widegrad_options)
  target_compile_options(widegrad_device PRIVATE -Xptxas=--warn-on-spills)
  if(WG_CUDA_CODE_FLAGS)
    set_target_properties(widegrad_device PROPERTIES CUDA_ARCHITECTURES OFF)
    set_source_files_properties(${WG_DEVICE_SOURCES} PROPERTIES COMPILE_OPTIONS "${WG_CUDA_CODE_FLAGS}")
    set_source_files_properties(kernels/cuda/fp8.cu kernels/cuda/norm.cu
                                PROPERTIES COMPILE_OPTIONS "${WG_CUDA_FP8_CODE_FLAGS}")
  endif()
  target_sources(widegrad_engine PRIVATE $<TARGET_OBJECTS:widegrad_device> $<TARGET_OBJECTS:widegrad_cutlass>)
  # Last, so that the linker prefers everyone else's optimised copies of shared templates.
  target_sources(widegrad_engine PRIVATE $<TARGET_OBJECTS:widegrad_cudnn>)
  target_link_libraries(widegrad_engine PRIVATE ${WG_CUDA_LIBRARIES})
endif()

if(WIDEGRAD_APPS)
  add_subdirectory(apps)
endif()
add_subdirectory(apps/package)
if(WIDEGRAD_TESTS)
  add_subdirectory(apps/examples)
  add_subdirectory(tests)
endif()
