add_dependencies(cli_test widegrad_program custom_model mixture_of_experts stateful_layers)
if(TARGET cli_emu_test)
  add_dependencies(cli_emu_test widegrad-emu)
endif()
file(CREATE_LINK ${CMAKE_CURRENT_LIST_DIR}/version1 ${PROJECT_BINARY_DIR}/tests/version1 SYMBOLIC)

add_test(NAME real_disk COMMAND ${CMAKE_CURRENT_LIST_DIR}/real_disk.sh $<TARGET_FILE:widegrad_program>)
set_tests_properties(real_disk PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)

add_test(NAME growth COMMAND ${CMAKE_CURRENT_LIST_DIR}/growth.sh $<TARGET_FILE:widegrad_program>)
add_test(NAME depth COMMAND ${CMAKE_CURRENT_LIST_DIR}/depth.sh $<TARGET_FILE:widegrad_program>)
set_tests_properties(growth depth PROPERTIES LABELS toolchain SKIP_RETURN_CODE 77 TIMEOUT 300)
