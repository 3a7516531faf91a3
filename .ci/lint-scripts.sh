#!/usr/bin/env bash
# Checks Python with ruff, and outside tests/ with mypy too, and shell scripts with shellcheck.
# The files in unchecked.txt are older than these checks, and are left as they are.
set -euo pipefail
cd "$(dirname "$0")/.."

files() { git ls-files --cached --others --exclude-standard | grep -vxFf .ci/unchecked.txt; }
mapfile -t python < <(files | grep '\.py$')
mapfile -t typed < <(files | grep '\.py$' | grep -v '^tests/')
mapfile -t shell < <(files | xargs -d '\n' awk 'FNR == 1 && (FILENAME ~ /\.sh$/ || /^#!.*[ \/](ba)?sh/) { print FILENAME }')

shellcheck "${shell[@]}"
((${#python[@]} > 0)) || exit 0
tools=${XDG_CACHE_HOME:-$HOME/.cache}/widegrad/linters
[[ -x $tools/bin/pip ]] || python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check ruff==0.14.0 mypy==1.18.2
"$tools/bin/ruff" check --no-cache --line-length 120 --select E,F,W,I,B,UP "${python[@]}"
((${#typed[@]} == 0)) || "$tools/bin/mypy" --strict --ignore-missing-imports --follow-imports silent \
  --cache-dir build/mypy "${typed[@]}"
