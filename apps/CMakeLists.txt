foreach(part text data run train jobs tools/audit)
  add_subdirectory(${part})
endforeach()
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

get_property(objects GLOBAL PROPERTY WG_CLI_OBJECTS)
get_property(libraries GLOBAL PROPERTY WG_CLI_LIBRARIES)
add_library(widegrad_cli SHARED ${objects})
add_library(widegrad::cli ALIAS widegrad_cli)
target_link_libraries(widegrad_cli PUBLIC widegrad PRIVATE ${libraries} ${WG_CUDA_LIBRARIES})
set_target_properties(widegrad_cli PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 EXPORT_NAME cli LINKER_LANGUAGE CXX)

add_executable(widegrad_program cli/program/widegrad.cpp)
target_link_libraries(widegrad_program PRIVATE widegrad_cli widegrad_options)
set_target_properties(widegrad_program PROPERTIES OUTPUT_NAME widegrad)
