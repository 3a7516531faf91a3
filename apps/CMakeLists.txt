set(WG_PART APPS)
add_library(widegrad SHARED)
foreach(part text data run train jobs tools/audit)
  add_subdirectory(${part})
endforeach()
wg_library(widegrad widegrad APPS)
target_link_libraries(widegrad PUBLIC widegrad_engine)
if(NOT WIDEGRAD_PROGRAM)
  return()
endif()

# What only the command needs is a library of its own. None of it is hot, and optimising it would cost more
# build time than it saves; the op table's references get a little.
foreach(part tools/check tools/report tools/study cli)
  add_subdirectory(${part})
endforeach()
target_compile_options(widegrad_check PRIVATE $<$<CONFIG:Release>:-O1>)
foreach(part report study commands)
  target_compile_options(widegrad_${part} PRIVATE -O0)
endforeach()

add_library(widegrad_cli SHARED)
wg_library(widegrad_cli cli CLI)
target_link_libraries(widegrad_cli PUBLIC widegrad PRIVATE ${WG_CUDA_LIBRARIES})

add_executable(widegrad_program cli/program/widegrad.cpp)
target_link_libraries(widegrad_program PRIVATE widegrad_cli widegrad_options)
set_target_properties(widegrad_program PROPERTIES OUTPUT_NAME widegrad)
