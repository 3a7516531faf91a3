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

# Builds the project in a folder with warnings as errors.
build_project() {
  local name=$1
  shift
  cmake -S "$name" -B "$name/build" -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
    -DCMAKE_CXX_FLAGS="-Wall -Werror" "$@"
  cmake --build "$name/build" -j 2
  if grep '"command".*main\.cpp' "$name/build/compile_commands.json" | grep -E -- '-Wshadow|-fopenmp|-fno-| -w |cuda'; then
    fail "Widegrad's flags reached $name"
  fi
}

# Runs a build of engine/main.cpp on one rank and on two.
check_engine() {
  local ranks
  for ranks in 1 2; do
    LD_DEBUG=files LD_DEBUG_OUTPUT=$work/loaded "$1" "$ranks" > "losses-$ranks"
  done
  paste losses-1 losses-2 | awk '{ print } NR == 1 { first = $1 } NF != 2 || !(($1 - $2) ^ 2 < 1e-6) { apart = 1 }
    END { exit apart || NR != 20 || !($1 < first / 2) }' || fail "the engine's losses do not fall, or do not agree"
  grep -q 'file=libwidegrad_engine' loaded.* || fail "the loader did not list the engine"
  if grep -E 'file=[^ ]*lib(icu|pcre2|archive|arrow|parquet|widegrad\.)' loaded.*; then
    fail "the engine loads libraries for text or data"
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

  if nm -DC prefix/lib*/libwidegrad_engine.so | grep -E 'wg::(data|train)::'; then
    fail "libwidegrad_engine.so holds or needs parts of apps"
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
    local name
    name=$(basename "$example")
    build_project "$name" -DCMAKE_PREFIX_PATH="$work/prefix" --no-warn-unused-cli "${nvcc[@]}"
    # Two need a model and data, and the tests of the build run them.
    [[ $name == fine_tune || $name == distill ]] || "$name/build/$name"
  done

  cp -r "$source/tests/package/engine" .
  build_project engine -DCMAKE_PREFIX_PATH="$work/prefix" -DCMAKE_CUDA_COMPILER=NOTFOUND --no-warn-unused-cli
  check_engine engine/build/engine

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

  # This is also the test of a build with no CUDA toolkit. It is barely optimised, only to be quick.
  local options=(-DWIDEGRAD_URL="file://$work/origin" -DCMAKE_CUDA_COMPILER=NOTFOUND
    -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS_NONE=-Og)
  cp -r "$source/tests/package/engine" app
  build_project app "${options[@]}"
  check_engine app/build/engine
  if grep -iE '^[^/#=]*(icu|pcre2|archive_|rapidjson|arrow|cli11|toml)[^=]*=' app/build/CMakeCache.txt; then
    fail "a project that links only the engine looked for libraries for text or data"
  fi
  if grep '"file".*/apps/' app/build/compile_commands.json; then fail "apps reached the engine's build"; fi

  # The same folder becomes a project that links all of Widegrad, so that the engine is compiled only once.
  cp "$source/apps/examples/custom_layer/main.cpp" "$source/tests/package/fetch/CMakeLists.txt" app
  build_project app "${options[@]}"
  app/build/app
  if ninja -C app/build -t targets all | grep -E '_test|widegrad_program|train_gpt'; then
    fail "Widegrad's tests or programs reached the user's build"
  fi
}

"$way"
