# The examples that bring kernels of their own also run on the emulated GPU.
if(TARGET widegrad_emu)
  foreach(example custom_op custom_optimizer)
    set(folder ${PROJECT_SOURCE_DIR}/apps/examples/${example})
    file(GLOB kernels CONFIGURE_DEPENDS ${folder}/*.cu)
    add_executable(${example}_emu ${folder}/main.cpp)
    wg_emulated_sources(${example}_emu ${kernels})
    target_link_libraries(${example}_emu PRIVATE widegrad_test_options widegrad_emu)
    set_target_properties(${example}_emu PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
    add_test(NAME example_${example}_emu COMMAND ${example}_emu)
  endforeach()
endif()

foreach(way installed fetched)
  add_test(NAME package_${way} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/as_a_user.sh ${way} ${PROJECT_SOURCE_DIR}
                                       ${PROJECT_BINARY_DIR})
  set_tests_properties(package_${way} PROPERTIES LABELS package TIMEOUT 1200 COST 1000)
endforeach()
add_test(NAME docs COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/check_docs.py ${PROJECT_SOURCE_DIR}
                           ${PROJECT_BINARY_DIR})
