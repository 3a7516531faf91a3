#!/usr/bin/env bash
# Each further file of tokens has to cost the same:  growth.sh WIDEGRAD
# It counts instructions, which unlike seconds do not depend on what else the machine does.
set -euo pipefail
command -v valgrind > /dev/null || exit 77
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

counts=()
for files in 1000 5000 9000; do
  mkdir "$work/$files"
  head -c $((4 * files)) /dev/zero | split -b 4 -a 4 --additional-suffix .bin - "$work/$files/"
  OMP_NUM_THREADS=1 valgrind --tool=cachegrind --cache-sim=no --cachegrind-out-file="$work/count" \
    "$1" inspect "$work/$files" > /dev/null 2> "$work/log" || { cat "$work/log" && exit 1; }
  counts+=("$(sed -n 's/^summary: //p' "$work/count")")
done
first=$((counts[1] - counts[0])) second=$((counts[2] - counts[1]))
echo "4,000 more files took $first instructions, and the next 4,000 took $second"
# Sorting the names adds a logarithm.
((100 * second < 115 * first))
