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
