"""Checks that the manual's links lead somewhere and that its quoted code is in the file that it names.

A code block after the line `<!-- from PATH -->` has to appear in PATH, apart from white space. A C++ block
with no such line has to be in a file of tests/manual/, and the build has to compile the file of every C++ block.
"""
import json
import re
import sys
from pathlib import Path

root, build = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()


def sources_in(unit):
    """The file itself, or those that a generated file includes."""
    if build not in unit.parents:
        return {unit}
    names = re.findall(r'#include "(.+\.(?:cpp|cu))"', unit.read_text(encoding="utf-8"))
    return set().union(*(sources_in((root / name).resolve()) for name in names))


def holds(path, code):
    """Whether the code is in the file, and not just inside one of its comments."""
    text = path.read_text(encoding="utf-8")
    forms = [(code, text), [re.sub(r"//.*", "", each) for each in (code, text)]]
    return all("".join(part.split()) in "".join(whole.split()) for part, whole in forms)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


units = json.loads((build / "compile_commands.json").read_text(encoding="utf-8"))
compiled = set().union(*(sources_in(Path(unit["file"]).resolve()) for unit in units))
manual = [path for path in compiled if root / "tests/manual" in path.parents]
tests = [path.read_text(encoding="utf-8") for path in compiled if root / "tests" in path.parents]
compiled |= {root / name for text in tests for name in re.findall(r'#include "(tests/.+\.h)"', text)}

problems, quotes = [], 0
folders = ("apps", "docs", "kernels", "nn", "tests", "third_party")
for page in [*root.glob("*.md"), *(page for folder in folders for page in root.glob(f"{folder}/**/*.md"))]:
    name = page.relative_to(root)
    text = page.read_text(encoding="utf-8")
    for path, language, code in re.findall(r"(?:<!-- from (\S+) -->\s*)?```(\S*)\n(.*?)```", text, re.S):
        is_cpp = language in ("cpp", "c++", "cuda")
        if not path and not is_cpp:
            continue
        quotes += 1
        if not any(file.exists() and holds(file, code) for file in ([root / path] if path else manual)):
            problems.append(f"{name}: this is not in {path or 'a compiled file of tests/manual/'}:\n{code}")
        elif path and is_cpp and root / path not in compiled:
            problems.append(f"{name}: the build does not compile {path}")
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        linked = page.parent / target if target else page
        if not linked.exists() or (anchor and anchor not in anchors_of(linked)):
            problems.append(f"{name}: the link to {target}#{anchor} is broken")
if quotes == 0:
    problems.append("no quoted code was found")
print("\n".join(problems) or f"{quotes} quotes match their files")
sys.exit(bool(problems))
