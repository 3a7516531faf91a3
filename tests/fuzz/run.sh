#!/bin/bash
# Fuzzes each parser with libFuzzer, under ASan and UBSan.
#
#   tests/fuzz/run.sh [SECONDS [TARGET...]]     default: 20 seconds for each target in targets.cpp
#
# Needs clang, lld, make, and clang's runtime and OpenMP (Debian: libclang-rt-14-dev libomp-14-dev). Corpora and
# findings stay in build/fuzz/TARGET/. To replay one: cd build/fuzz && FUZZ_TARGET=TARGET ./fuzz TARGET/crash-...
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
seconds=${1:-20}
targets=("${@:2}")
[ ${#targets[@]} -gt 0 ] || targets=(safetensors manifest state shard index text records chat tokenizer config weight_map)

mkdir -p "$root/build/fuzz/include/widegrad"
cd "$root/build/fuzz"
ln -sfn "$root" source
for layer in core kernels autograd nn dist optim apps; do ln -sfn "../../source/$layer" "include/widegrad/$layer"; done
printf '#define WG_VERSION "fuzz"\n#define WG_WITH_CUDA 0\n' > include/widegrad/config.h.new
cmp -s include/widegrad/config.h{.new,} || mv include/widegrad/config.h{.new,}
# The readers of tables use the release build's Arrow, which is not instrumented.
ln -sfn ../lib/widegrad widegrad

# Only the parsers and what they call are built. The linker drops the functions that would need the rest.
make --silent --jobs="$(nproc)" --file=- <<'MAKEFILE'
sources := $(wildcard $(addprefix source/,core/*.cpp apps/text/*.cpp apps/data/*.cpp apps/data/*/*.cpp)) \
           $(addprefix source/,tests/fuzz/targets.cpp apps/run/manifest.cpp optim/saved_state.cpp optim/recipe.cpp \
             dist/buckets.cpp dist/launch.cpp nn/gpt_config.cpp nn/hf_config.cpp nn/hf_import.cpp)
objects := $(sources:source/%.cpp=objects/%.o)
flags := -O1 -gline-tables-only -fopenmp -fsanitize=fuzzer,address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all
fuzz: $(objects)
	clang++ $(flags) -fuse-ld=lld -Wl,--gc-sections $^ -lspdlog -lfmt -lxxhash -lpcre2-8 -licuuc \
	  -larchive -lz -o $@
# RapidJSON 1.1.0 adds to a null pointer to see that its stack is empty.
objects/apps/data/readers/json_records.o: flags += -fno-sanitize=pointer-overflow
objects/%.o: source/%.cpp
	mkdir -p $(@D)
	clang++ -std=c++20 $(flags) -ffunction-sections -fdata-sections -DSPDLOG_COMPILED_LIB -DSPDLOG_FMT_EXTERNAL \
	  -Iinclude -Isource -MMD -MP -c $< -o $@
-include $(objects:.o=.d)
MAKEFILE

fuzz() {
  mkdir -p "$2/corpus"
  if FUZZ_TARGET=$2 nice ./fuzz "$2/corpus" -max_total_time="$1" -max_len=4096 -timeout=30 -malloc_limit_mb=512 \
    -artifact_prefix="$2/" > "$2/log" 2>&1; then
    echo "$2: $(grep -o '^Done .*' "$2/log"), nothing found"
  else
    tail -n 60 "$2/log"
    echo "$2: FAILED; see build/fuzz/$2/log"
    return 1
  fi
}
export -f fuzz
printf '%s\n' "${targets[@]}" | xargs -P "$(nproc)" -n 1 bash -c 'fuzz "$@"' fuzz "$seconds"
