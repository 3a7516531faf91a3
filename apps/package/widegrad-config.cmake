# What find_package(widegrad) loads: the targets widegrad::engine, widegrad::widegrad and widegrad::cli, and
# widegrad_kernel_sources().
include(CMakeFindDependencyMacro)
find_dependency(fmt)
include(${CMAKE_CURRENT_LIST_DIR}/widegrad-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/kernel_sources.cmake)
