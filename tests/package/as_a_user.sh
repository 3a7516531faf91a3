#!/usr/bin/env bash
# Uses Widegrad from outside the checkout:  as_a_user.sh installed|fetched SOURCE_DIR BUILD_DIR
set -euo pipefail
way=$1 source=$2 build=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# Builds the project in a folder with warnings as errors, and runs the program of that name.
build_and_run() {
  local name=$1
  shift
  cmake -S "$name" -B "$name/build" -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
    -DCMAKE_CXX_FLAGS="-Wall -Werror" "$@"
  cmake --build "$name/build" -j 2
  "$name/build/$name"
  if grep '"command".*main\.cpp' "$name/build/compile_commands.json" | grep -E -- '-Wshadow|-fopenmp|-fno-| -w |cuda'; then
    fail "Widegrad's flags reached $name"
  fi
}

installed() {
  cmake --install "$build" --prefix staged > /dev/null
  mv staged prefix # an installed tree may move
  if grep -rIl -e "$source" -e "$build" prefix; then fail "installed files name the checkout"; fi
  if ldd prefix/bin/widegrad | grep -e "$build" -e "not found"; then fail "the command needs the build folder"; fi
  if ldd prefix/bin/widegrad | grep 'libcuda\.so'; then fail "the command needs NVIDIA's driver"; fi

  # Where the system allows it, an empty folder hides the checkout and the build while the command trains.
  cp "$source/LICENSE" text.txt
  local train=(prefix/bin/widegrad train --data text.txt --out run --model tiny --seq-len 16 --steps 5)
  if unshare --map-root-user --mount true 2> /dev/null; then
    unshare --map-root-user --mount bash -ec \
      'mount -t tmpfs none "$1"; mount -t tmpfs none "$2"; shift 2; "$@"' - "$build" "$source" "${train[@]}"
  else
    "${train[@]}"
  fi
  [ "$(wc -l < run/metrics.jsonl)" = 5 ] || fail "the installed command did not train"

  if ldd prefix/lib*/libwidegrad.so | grep arrow; then fail "libwidegrad.so needs Arrow"; fi
  if [ -e "$build/lib/widegrad/libwidegrad_tables.so" ]; then
    ldd prefix/lib*/widegrad/libwidegrad_tables.so | grep 'prefix/.*libparquet' || fail "Arrow was not installed"
    [ "$(printf 'id,text\n1,a\n' | gzip | prefix/bin/widegrad tokenize - --json)" = '{"ids":[97]}' ] ||
      fail "the installed command did not read a table from a pipe"
  fi

  if nm -DC prefix/lib*/libwidegrad.so | grep -E 'wg::(cli|check|report|study)::'; then
    fail "libwidegrad.so holds parts of the command"
  fi
  mkdir own
  cp "$source/apps/cli/program/widegrad.cpp" own/main.cpp
  printf '%s\n' 'cmake_minimum_required(VERSION 3.25)' 'project(own CXX)' 'find_package(widegrad REQUIRED)' \
    'add_executable(own main.cpp)' 'target_link_libraries(own PRIVATE widegrad::cli)' > own/CMakeLists.txt
  cmake -S own -B own/build -G Ninja -DCMAKE_PREFIX_PATH="$work/prefix"
  cmake --build own/build
  own/build/own eval --model run --data text.txt

  for example in "$source"/apps/examples/*/; do
    cp -r "$example" .
    # One example keeps nvcc, if there is one. The others show that users can do without it.
    local nvcc=(-DCMAKE_CUDA_COMPILER=NOTFOUND)
    if [[ $example == */custom_op/ ]] || nvidia-smi > /dev/null 2>&1; then nvcc=(); fi
    build_and_run "$(basename "$example")" -DCMAKE_PREFIX_PATH="$work/prefix" --no-warn-unused-cli "${nvcc[@]}"
  done

  local modern=(custom_model/build/custom_model train --model modern-tiny --data text.txt --out modern --seq-len 16
    --steps 6 --device cpu)
  "${modern[@]}" --ranks 2 --stop-after 3
  "${modern[@]}"
  [ "$(wc -l < modern/metrics.jsonl)" = 6 ] || fail "custom_model did not resume"
}

fetched() {
  # A repository of the sources as they are now, committed or not.
  mkdir origin
  tar -C "$source" -c CMakeLists.txt LICENSE core kernels autograd nn dist optim apps tests third_party | tar -C origin -x
  git -C origin init -q -b main
  git -C origin add .
  git -C origin -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false commit -qm sources

  mkdir app
  cp "$source/apps/examples/custom_layer/main.cpp" "$source/tests/package/fetch/CMakeLists.txt" app
  # This is also the test of a build with no CUDA toolkit. It is barely optimised, only to be quick.
  build_and_run app -DWIDEGRAD_URL="file://$work/origin" -DCMAKE_CUDA_COMPILER=NOTFOUND -DCMAKE_UNITY_BUILD=ON \
    -DCMAKE_UNITY_BUILD_BATCH_SIZE=32 -DCMAKE_BUILD_TYPE=None
  if ninja -C app/build -t targets all | grep -E '_test|widegrad_program|train_gpt'; then
    fail "Widegrad's tests or programs reached the user's build"
  fi
}

"$way"
