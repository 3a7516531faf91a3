#!/usr/bin/env bash
# make-bundle.sh BUILD_DIR OUT_DIR
# Packs a finished build into a folder for a GPU host that has no network or package manager. NVIDIA's libraries
# stay behind: run.sh finds the host's own.
set -euo pipefail

readonly limit_bytes=50000000
readonly nvidia='^lib(cuda|cublas|cudnn|nccl|nv)'
readonly glibc='^(ld-linux|lib(c|m|mvec|dl|rt|pthread|util|resolv)\.so)'

refuse() {
  echo "make-bundle: $*" >&2
  exit 2
}

[[ $# -eq 2 ]] || refuse "usage: make-bundle.sh BUILD_DIR OUT_DIR"
source_dir=$(cd "$(dirname "$0")/../.." && pwd)
build=$1 out=${2%/}
[[ -x $build/bin/widegrad ]] || refuse "$build/bin/widegrad is missing; run ./dev build first"
if [[ -e $out && ! -f $out/lib.tar.gz && -n $(ls -A "$out") ]]; then
  refuse "$out exists and is not a bundle; name a new folder"
fi

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
bundle=$stage/bundle
mkdir -p "$bundle"/{bin,bench,licenses} "$stage"/lib/{glibc,bin,tests}

strip -o "$bundle/bin/widegrad" "$build/bin/widegrad"
cp "$bundle/bin/widegrad" "$stage/lib/bin/" # where the tests look for it
programs=("$build/bin/widegrad")
for suite in kernels core autograd nn optim dist run train jobs cli examples manual; do
  program=$build/tests/${suite}_test
  if [[ -x $program ]]; then
    strip -o "$stage/lib/tests/${suite}_test" "$program"
    programs+=("$program")
  else
    echo "make-bundle: leaving out $program, which has not been built" >&2
  fi
done

# Prints the path of each library that the given files load, directly or not, under the name they know it by.
libraries_of() {
  local listing
  listing=$(ldd "$@")
  if grep 'not found' <<<"$listing" >&2; then refuse "the build cannot find the libraries above"; fi
  sed -nE 's/^\t(.* => )?(\/.*) \(0x.*/\2/p' <<<"$listing" | sort -u
}

libraries_of "${programs[@]}" >"$stage/libraries"
# cuDNN loads its own parts later, and they need more.
if cudnn=$(grep -m1 '/libcudnn\.so' "$stage/libraries"); then
  libraries_of "$(dirname "$cudnn")"/libcudnn_graph.so.* | grep -v /libcudnn >>"$stage/libraries"
fi

# cuBLASLt is loaded on first use, so ldd does not list it. Its major version is cudart's.
sed -n 's|.*/libcudart\(\.so\.[0-9]*\)$|libcublasLt\1|p' "$stage/libraries" | sort -u >"$bundle/nvidia-libraries.txt"
sort -u "$stage/libraries" | while read -r library; do
  name=$(basename "$library")
  if [[ $name =~ $nvidia ]]; then
    echo "$name" >>"$bundle/nvidia-libraries.txt"
  elif [[ $name == libwidegrad* ]]; then
    strip -o "$stage/lib/$name" "$library"
  else
    [[ $name =~ $glibc ]] && folder=$stage/lib/glibc || folder=$stage/lib
    cp -L "$library" "$folder/$name"
    real=$(realpath "$library")
    package=$(dpkg-query -S "$real" "${real#/usr}" 2>/dev/null | sed -n '1s/:.*//p' || true)
    if [[ -f /usr/share/doc/$package/copyright ]]; then
      cp "/usr/share/doc/$package/copyright" "$bundle/licenses/$package"
    fi
  fi
done
tar -czf "$bundle/lib.tar.gz" -C "$stage" lib

cp "$source_dir/tests/bundle/run.sh" "$bundle/"
cp "$source_dir/LICENSE" "$bundle/licenses/widegrad"
cat "$source_dir"/docs/*.md >"$bundle/text.txt"
cp "$source_dir"/tests/bench/*.py "$bundle/bench/"

bytes=$(du -sb "$bundle" | cut -f1)
((bytes < limit_bytes)) || refuse "the bundle takes $bytes bytes, over its limit of $limit_bytes; use a release build"
mkdir -p "$out"
# Only the bundle's own entries are replaced, so a report that lies beside them stays.
for entry in "$bundle"/*; do
  rm -rf "${out:?}/$(basename "$entry")"
  mv "$entry" "$out/"
done
echo "$out: $((bytes / 1000000)) MB. Copy it to the GPU host and run its run.sh."
