# The tests of the readers pack their own files, and read records.parquet.
target_link_libraries(data_test_objects PRIVATE wg::archive)
target_compile_definitions(data_test_objects PRIVATE WG_DATA_TESTS="${CMAKE_CURRENT_LIST_DIR}"
                                                     WG_WITH_TABLES=$<TARGET_EXISTS:widegrad_tables>)
foreach(program data_test data_emu_test)
  if(TARGET ${program})
    target_link_libraries(${program} PRIVATE wg::archive)
  endif()
endforeach()
