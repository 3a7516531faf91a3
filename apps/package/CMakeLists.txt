# The CMake package: what users' projects get, from a checkout or after `cmake --install`.
include(kernel_sources.cmake)
if(WG_WITH_CUDA)
  set_target_properties(widegrad_engine PROPERTIES WIDEGRAD_CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
                                                   EXPORT_PROPERTIES WIDEGRAD_CUDA_ARCHITECTURES)
endif()
if(NOT WIDEGRAD_PROGRAM)
  return()
endif()

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/widegrad)
set(header_dir ${CMAKE_INSTALL_INCLUDEDIR}/widegrad)

# The command finds the libraries beside it wherever the prefix moves. They keep the folders in which their
# dependencies were found, such as a conda environment's or the CUDA toolkit's.
set(libraries widegrad_engine widegrad widegrad_cli)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(widegrad_program PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
set_target_properties(${libraries} PROPERTIES INSTALL_RPATH $ORIGIN)
set_target_properties(${libraries} widegrad_program PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS widegrad_program)
install(TARGETS ${libraries} EXPORT widegrad-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(TARGET widegrad_tables)
  # Arrow goes along, since the cache folder that it lies in is one user's and may be emptied.
  set_target_properties(widegrad_tables PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS widegrad_tables DESTINATION ${CMAKE_INSTALL_LIBDIR}/widegrad)
  install(FILES ${WG_ARROW_LIBRARIES} DESTINATION ${CMAKE_INSTALL_LIBDIR}/widegrad)
  install(FILES ${WG_ARROW_LICENSES} DESTINATION ${CMAKE_INSTALL_DOCDIR}/arrow)
endif()
install(EXPORT widegrad-targets NAMESPACE widegrad:: DESTINATION ${package_dir})
foreach(folder ${WG_ENGINE_LAYERS} apps/text apps/data apps/run apps/train apps/jobs apps/tools/audit)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/${folder}/ DESTINATION ${header_dir}/${folder}
          FILES_MATCHING PATTERN *.h PATTERN *.cuh)
endforeach()
install(FILES ../cli/main.h DESTINATION ${header_dir}/apps/cli)
install(FILES ../widegrad.h ${WG_INCLUDE}/widegrad/config.h DESTINATION ${header_dir})
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)

# Programs written against one release keep working, after the steps in CHANGELOG.md.
write_basic_package_version_file(widegrad-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES widegrad-config.cmake kernel_sources.cmake ${CMAKE_CURRENT_BINARY_DIR}/widegrad-config-version.cmake
        DESTINATION ${package_dir})
