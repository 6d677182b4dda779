"""Reads the manual's pages, so that tests can do as they say."""

import re
from pathlib import Path

DOC = Path(__file__).resolve().parents[2] / "doc"


def code_blocks(page, language):
    text = (DOC / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
