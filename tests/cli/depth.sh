#!/usr/bin/env bash
# Each further layer has to cost the same, to start LoRA, to export and read its adapter, and to audit:
#   depth.sh WIDEGRAD
# It counts instructions, which unlike seconds do not depend on what else the machine does.
set -euo pipefail
command -v valgrind > /dev/null || exit 77
widegrad=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export OMP_NUM_THREADS=1
seq 100 > text.txt
small=(--data ../text.txt --seq-len 2 --batch 1 --device cpu)

# count NAME ARGUMENT... adds the command's instructions to the file NAME.
count() {
  valgrind --tool=cachegrind --cache-sim=no --cachegrind-out-file=count "$widegrad" "${@:2}" &> log ||
    { cat log && exit 1; }
  sed -n 's/^summary: //p' count >> "../$1"
}

for layers in 4 20 36; do
  mkdir -p "$layers/shape"
  cd "$layers"
  echo '{"model_type": "llama", "vocab_size": 256, "hidden_size": 4, "intermediate_size": 4,
         "num_attention_heads": 1, "num_hidden_layers": '"$layers}" > shape/config.json
  "$widegrad" train "${small[@]}" --model shape --out run --steps 1 --val-tokens 2 &> log
  "$widegrad" export run --out base &> log
  count lora train "${small[@]}" --model base --lora-rank 1 --out lora --steps 1 --val-tokens 2
  "$widegrad" export lora --out adapter --adapter-only &> log
  count merge export base --adapter adapter --out merged
  count audit audit "${small[@]}" --model base --out audit.html
  cd ..
done

status=0
for name in lora merge audit; do
  mapfile -t counts < "$name"
  first=$((counts[1] - counts[0])) second=$((counts[2] - counts[1]))
  echo "$name: 16 more layers took $first instructions, and the next 16 took $second"
  # Sorted names add a logarithm.
  ((100 * second < 112 * first)) || status=1
done
exit "$status"
