# cpu_test.cpp chooses the instruction set through Highway.
foreach(target kernels_test_objects kernels_test kernels_emu_test)
  if(TARGET ${target})
    target_link_libraries(${target} PRIVATE wg::highway)
  endif()
endforeach()

# The op table is part of the command. The linker drops its checks of a cluster, which would need the rest of apps.
if(TARGET kernels_emu_test)
  target_compile_options(widegrad_check PRIVATE -ffunction-sections -fdata-sections)
  target_link_libraries(kernels_emu_test PRIVATE widegrad_check)
  target_link_options(kernels_emu_test PRIVATE LINKER:--gc-sections)
endif()

# AdamW's CPU loop is many times slower unless the compiler, which may be the one behind nvcc, vectorises it.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64 AND CMAKE_BUILD_TYPE STREQUAL Release)
  add_test(NAME adamw_is_vectorised
           COMMAND bash -c [["$0" -dC "$1" | sed -n '/^[0-9a-f]* <.*AdamW/,/^$/p' | grep -c sqrtps]]
                   ${CMAKE_OBJDUMP} $<TARGET_FILE:widegrad_engine>)
  set_tests_properties(adamw_is_vectorised PROPERTIES LABELS toolchain)
endif()
