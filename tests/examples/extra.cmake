add_library(example_architectures OBJECT ${PROJECT_SOURCE_DIR}/apps/examples/custom_model/main.cpp
                                         ${PROJECT_SOURCE_DIR}/apps/examples/mixture_of_experts/main.cpp
                                         ${PROJECT_SOURCE_DIR}/apps/examples/stateful_layers/main.cpp)
target_link_libraries(example_architectures PRIVATE widegrad_test_options)
target_compile_definitions(example_architectures PRIVATE WG_EXAMPLE_SOURCE)
target_compile_options(example_architectures PRIVATE -include ${CMAKE_CURRENT_LIST_DIR}/architectures.h)
set_target_properties(example_architectures PROPERTIES UNITY_BUILD OFF)
target_link_libraries(examples_test PRIVATE example_architectures)
if(TARGET examples_emu_test)
  target_link_libraries(examples_emu_test PRIVATE example_architectures)
endif()
