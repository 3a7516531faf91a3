find_package(GTest REQUIRED)

add_library(widegrad_test_options INTERFACE)
target_include_directories(widegrad_test_options INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(widegrad_test_options INTERFACE widegrad_options GTest::gtest)
# Test code is long and cold: optimising it costs more build time than it saves.
target_compile_options(widegrad_test_options INTERFACE -O0)
# UBSan's checks of every pointer would nearly double that time again. The library and its kernels keep them.
target_compile_options(widegrad_test_options INTERFACE
                       $<$<CONFIG:None>:-fno-sanitize=null,alignment,pointer-overflow,vptr>)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(widegrad_test_support OBJECT ${support})
target_link_libraries(widegrad_test_support PRIVATE widegrad_test_options)

# wg_test_program(NAME OBJECTS LIBRARY [arguments]) links a GoogleTest program and registers it.
function(wg_test_program name objects library)
  add_executable(${name} $<TARGET_OBJECTS:${objects}> $<TARGET_OBJECTS:widegrad_test_support>)
  target_link_libraries(${name} PRIVATE ${library} GTest::gtest Threads::Threads)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1 ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

# The sanitizer presets leave out what they would not run: the checks of NVIDIA's tools, and the peers' drivers.
string(REGEX MATCH "-fsanitize=[a-z]+" sanitizer "${CMAKE_CXX_FLAGS}")

if(WG_WITH_CUDA)
  add_subdirectory(emu)
endif()
if(WG_WITH_CUDA AND NOT sanitizer)
  add_subdirectory(cudnn)
  add_subdirectory(ptx)
endif()

# Each folder becomes FOLDER_test. With CUDA the same objects also become FOLDER_emu_test, which runs the
# cases that are parametrised on the CUDA device against the emulated backend.
foreach(folder core kernels autograd nn dist optim text data run train jobs report cli examples stored manual)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    continue()
  endif()
  add_library(${folder}_test_objects OBJECT ${sources})
  target_link_libraries(${folder}_test_objects PRIVATE widegrad_test_options)
  wg_test_program(${folder}_test ${folder}_test_objects widegrad_cli)
  if(TARGET widegrad_emu AND folder MATCHES "^(core|kernels|optim)$")
    wg_test_program(${folder}_emu_test ${folder}_test_objects widegrad_emu_engine --gtest_filter=*cuda*)
  elseif(TARGET widegrad_emu AND NOT folder MATCHES "^(text|report|stored)$")
    wg_test_program(${folder}_emu_test ${folder}_test_objects widegrad_emu --gtest_filter=*cuda*)
  endif()
  include(${folder}/extra.cmake OPTIONAL)
endforeach()

# The longest go first, so that none runs alone at the end.
set_tests_properties(cli_test dist_test PROPERTIES COST 100)

# TSan runs the threads and the emulated kernels, for which it builds neither apps nor anything with nvcc.
if(TARGET widegrad_emu AND sanitizer STREQUAL -fsanitize=thread)
  add_custom_target(races DEPENDS core_emu_test kernels_emu_test optim_emu_test)
  add_test(NAME core_threads_test COMMAND core_emu_test --gtest_brief=1)
  set_tests_properties(core_threads_test kernels_emu_test optim_emu_test PROPERTIES LABELS races TIMEOUT 900)
endif()

add_subdirectory(package)
if(sanitizer)
  return()
endif()

# The library's side of peers/test_models.py and peers/test_examples.py.
add_executable(gpt_driver peers/gpt_driver.cpp)
target_link_libraries(gpt_driver PRIVATE widegrad widegrad_test_options)
add_executable(example_driver peers/example_driver.cpp)
target_link_libraries(example_driver PRIVATE example_architectures widegrad_cli widegrad_test_options)
set_target_properties(gpt_driver example_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

foreach(name attention layers saving)
  add_executable(${name}-bench bench/${name}.cpp)
  target_link_libraries(${name}-bench PRIVATE widegrad widegrad_options)
  target_compile_options(${name}-bench PRIVATE -O0)
endforeach()
