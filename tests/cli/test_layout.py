"""The source keeps the shape that doc/architecture.md describes."""

import re
from collections import Counter
from graphlib import TopologicalSorter

SOURCES = {".c", ".cu"}
HEADERS = {".h", ".cuh"}


def files_of(root):
    return [path for path in (root / "code").rglob("*") if path.suffix in SOURCES | HEADERS]


def included_folders(root, depth):
    """For each folder, cut to so many levels, the others that it includes."""
    folders = {}
    for path in files_of(root):
        own = path.relative_to(root / "code").parts[:-1][:depth]
        names = re.findall(r'#include "(.+)/', path.read_text())
        folders.setdefault(own, set()).update({tuple(n.split("/")[:depth]) for n in names} - {own})
    return folders


def test_no_folders_include_each_other(root):
    for depth in (1, 3):
        order = list(TopologicalSorter(included_folders(root, depth)).static_order())
        assert order.index(("base",)) < order.index(("gpt",)) < order.index(("cli",))


def test_no_folder_is_crowded(root):
    """A source and its header count once."""
    modules = Counter(folder for folder, _ in {(p.parent, p.stem) for p in files_of(root)})
    assert {folder.name: count for folder, count in modules.items() if count > 25} == {}


def test_only_a_family_knows_which_one_it_is(root):
    """The rest ask for its properties, and neither name its symbols nor compare its name."""
    code = root / "code"
    names = re.findall(r"DO\((\w+)\)", (code / "gpt/families/list.c").read_text())
    assert "llama" in names
    any_name = "(" + "|".join(names) + ")"
    naming = re.compile(
        rf"\b{any_name}_(family|reference)\b|\bmodeling_{any_name}\b|FAMILIES\[\d"
        r"|cmp\([^;]*family\)?->(name|gguf\.name|hf\.model_type)"
    )
    exempt = {code / "gpt/families", code / "gpt/reference", code / "gpt/gpt_cpu.c"}
    others = [path for path in files_of(root) if not exempt & {path, path.parent}]
    assert [path.name for path in others if naming.search(path.read_text())] == []
