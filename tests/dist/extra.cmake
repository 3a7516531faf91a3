target_link_libraries(dist_test_objects PRIVATE wg::gloo)

# The bundle starts from another folder, on its own libraries, and can start ranks there.
add_test(NAME bundle COMMAND bash -ec [[
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  "$0" "$1" "$scratch/made"
  mv "$scratch/made" "$scratch/moved here"
  XDG_CACHE_HOME=$scratch CUDA_HOME=$2 LD_DEBUG=libs LD_DEBUG_OUTPUT=$scratch/loaded \
    "$scratch/moved here/run.sh" widegrad doctor --device cpu --only matmul collectives
  grep -q "init: $scratch/widegrad/.*/libhwy" "$scratch"/loaded.*
  ]] ${PROJECT_SOURCE_DIR}/tests/bundle/make-bundle.sh ${PROJECT_BINARY_DIR} "${CUDAToolkit_LIBRARY_ROOT}")
set_tests_properties(bundle PROPERTIES LABELS toolchain TIMEOUT 300)
