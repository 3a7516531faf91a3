wg_layer(data FOLDERS chat readers
              LIBRARIES wg::archive wg::zlib wg::rapidjson Threads::Threads ${CMAKE_DL_LIBS})

# Arrow is large, so only a process that reads a table loads it. readers/tables.cpp looks in this folder.
if(TARGET wg::arrow)
  add_library(widegrad_tables MODULE readers/arrow/tables.cpp)
  target_link_libraries(widegrad_tables PRIVATE widegrad_options wg::arrow wg::rapidjson)
  target_compile_options(widegrad_tables PRIVATE $<$<CONFIG:Release>:-O1>)
  set_target_properties(widegrad_tables PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/widegrad)
  add_dependencies(widegrad widegrad_tables)
else()
  file(REMOVE ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/widegrad/libwidegrad_tables.so)
endif()
