"""octet and huggingface_hub each read the cache that the other wrote."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.model_files import write_random_llama

pytest.importorskip("huggingface_hub")

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.fixture(autouse=True)
def commit(hub, root):
    write_random_llama("llama", vocab_size=400)
    shutil.copy(root / "tests/data/samples/tokenizer.json", "llama")
    return hub.publish("org/tiny", "llama")


def python(program):
    """huggingface_hub reads its variables when it is imported."""
    command = [sys.executable, "-c", f"import huggingface_hub as hub\n{program}"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()


def download_all():
    return python(f"for file in {FILES}: print(hub.hf_hub_download('org/tiny', file))")


def test_it_reads_our_cache(octet, hub, commit, monkeypatch):
    octet.run("info", "hf:org/tiny")
    hub.requests.clear()
    download_all()
    assert hub.downloads() == []
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for file, path in zip(FILES, download_all(), strict=True):
        assert Path(path).read_bytes() == Path("llama", file).read_bytes()
    assert python(
        "cache = hub.scan_cache_dir()\n"
        "(repository,) = cache.repos\n"
        "absent = hub.try_to_load_from_cache('org/tiny', 'added_tokens.json')\n"
        "print(len(cache.warnings), repository.nb_files, repository.refs['main'].commit_hash,\n"
        "      absent is hub._CACHED_NO_EXIST)"
    ) == ["0", "3", commit, "True"]


def test_we_read_its_cache(octet, hub, monkeypatch):
    download_all()
    hub.requests.clear()
    expected = octet.json("info", "llama")
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert octet.json("info", "hf:org/tiny") == expected
    assert hub.requests == []
    assert octet.json("info", "hf:org/tiny") == expected
    assert hub.downloads() == []
