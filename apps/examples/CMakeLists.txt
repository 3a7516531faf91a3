# Each folder is a project of its own, which also builds against the installed package.
foreach(example grad_dtype train_gpt custom_layer custom_op custom_optimizer custom_model mixture_of_experts
                stateful_layers)
  add_subdirectory(${example})
  target_link_libraries(${example} PRIVATE widegrad_options)
  add_test(NAME example_${example} COMMAND ${example})
endforeach()

# These need a model and data, so tests/jobs runs them.
foreach(example fine_tune distill)
  add_subdirectory(${example})
  target_link_libraries(${example} PRIVATE widegrad_options)
endforeach()
