"""Normalizers, and BPE over characters. tests/outside compares them with Hugging Face's."""

import json
import random
from pathlib import Path

import pytest
from support.model_files import read_gguf, write_json, write_random_llama

MARK = "\u2581"
MERGES = [[MARK, "a"], ["a", "b"], [MARK, MARK], [MARK + "a", "b"], ["b", MARK]]
SPECIAL = ["<unk>", "<s>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
NAMES = [*SPECIAL, *BYTES, MARK, "a", "b", "é", *map("".join, MERGES)]
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": MARK}
PREPEND = {"type": "Prepend", "prepend": MARK}
STRIP = {"type": "Strip", "strip_left": True, "strip_right": True}


def normalizers(*steps):
    steps = [{"type": step} if isinstance(step, str) else step for step in steps]
    return {"normalizer": {"type": "Sequence", "normalizers": steps}}


def metaspace(scheme, **options):
    step = {"type": "Metaspace", "replacement": MARK, "prepend_scheme": scheme, "split": False}
    return {"pre_tokenizer": step | options}


def model(**options):
    vocab = {name: i for i, name in enumerate(NAMES)}
    usual = {"vocab": vocab, "merges": MERGES, "byte_fallback": True, "unk_token": "<unk>"}
    return {"model": usual | options}


LLAMA2 = normalizers(PREPEND, MARK_SPACES)


def write(parts, path="tokenizer.json"):
    added = [{"id": i, "content": name, "special": True} for i, name in enumerate(SPECIAL)]
    write_json(path, {"added_tokens": added} | model() | parts)
    return path


def ids(octet, parts, content, name="a.txt", *flags):
    Path(name).write_bytes(content)
    return octet.json("tokenize", name, "--tokenizer", write(parts), *flags)["ids"]


@pytest.mark.parametrize(
    ("parts", "text", "tokens"),
    [
        (LLAMA2, "ab  b<s>a\n", "_ab __ b <s> _a <0x0A>"),
        (LLAMA2, " bb b", "__ b b_ b"),
        (metaspace("first"), "a<s>a", "_a <s> a"),
        (metaspace("first"), "<s>a", "<s> a"),
        (metaspace("always"), " a<s>a", "_a <s> _a"),
        (metaspace("never", split=True), "b b", "b _ b"),
        (model(byte_fallback=False, fuse_unk=True), "a你好b", "a <unk> b"),
        (model(byte_fallback=False), "a你好b", "a <unk> <unk> b"),
        (normalizers("NFC"), "e\u0301", "é"),
        (normalizers("NFD"), "é\u0323", "<0x65> <0xCC> <0xA3> <0xCC> <0x81>"),
        (normalizers("NFKD", "StripAccents", "Lowercase", STRIP), "\u3000\uff21\u1e02 ", "ab"),
        (normalizers(MARK_SPACES | {"pattern": {"Regex": r"\s+"}}), "b \n\ta", "b _a"),
    ],
)
def test_the_known_tokens(octet, parts, text, tokens):
    found = [NAMES[i] for i in ids(octet, parts, text.encode())]
    assert found == tokens.replace("_", MARK).split()


def test_bytes_that_are_not_utf8_pass_the_normalizers(octet):
    parts = normalizers("NFKC", "Lowercase", STRIP, MARK_SPACES | {"pattern": {"Regex": "x"}})
    found = ids(octet, parts, b"A\xff\xe4x", "a.txt", "--encoding=bytes")
    assert [NAMES[i] for i in found] == ["a", "<0xFF>", "<0xE4>", MARK]


@pytest.mark.parametrize("parts", [LLAMA2, normalizers("NFC") | metaspace("always")])
def test_a_text_in_chunks_has_the_ids_of_one_row(octet, parts):
    pieces = ["a", "b", " ", "  ", "e\u0301", "\n", "<s>"]
    text = "".join(random.Random(1).choices(pieces, k=350_000))
    row = json.dumps({"text": text}).encode()
    assert ids(octet, parts, text.encode()) == ids(octet, parts, row, "a.jsonl")


def test_a_completion_gets_no_space_before_it(octet):
    found = ids(octet, LLAMA2, b'{"prompt": "a", "completion": "b"}', "a.jsonl")
    assert [NAMES[i] for i in found[:2]] == [MARK + "a", "b"]


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (normalizers("BertNormalizer"), '"BertNormalizer" is not supported'),
        (normalizers(*["NFC"] * 17), "more than 16 normalizers"),
        (normalizers(MARK_SPACES | {"pattern": {"String": ""}}), "with an empty pattern"),
        (normalizers(*[MARK_SPACES | {"content": " " * 99}] * 9), "over 64 times as long"),
        (normalizers(STRIP) | metaspace("first"), '"first" is not supported'),
        (metaspace("last"), '"last" is not supported'),
        (metaspace("first", replacement="_"), 'replacement "_" is not supported'),
        (model(ignore_merges=True), '"ignore_merges" is not supported'),
        (model(byte_fallback=False, unk_token="?"), 'unk_token "?" is not in'),
        ({"decoder": {"type": "WordPiece"}}, '"WordPiece" is not supported'),
    ],
)
def test_what_is_not_built_is_refused_by_name(octet, parts, words):
    Path("a.txt").write_text("a b")
    assert words in octet.refuses("tokenize", "a.txt", "--tokenizer", write(parts), "--json")


def test_gguf_gets_scores_in_the_order_of_the_merges(octet):
    write_random_llama("llama", vocab_size=len(NAMES))
    write(LLAMA2, "llama/tokenizer.json")
    octet.run("export", "llama", "out.gguf")
    keys, _ = read_gguf("out.gguf")
    assert keys["tokenizer.ggml.model"] == "llama"
    assert keys["tokenizer.ggml.add_space_prefix"]
    assert keys["tokenizer.ggml.tokens"] == NAMES
    assert keys["tokenizer.ggml.scores"][-6:] == [-6, -1, -2, -3, -4, -5]
    assert keys["tokenizer.ggml.token_type"] == [2, 3] + [6] * 256 + [1] * 9


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (normalizers("Lowercase", MARK_SPACES), '"Lowercase"'),
        (metaspace("first", split=True), "would split text otherwise"),
        (LLAMA2 | model(byte_fallback=False), "byte_fallback"),
    ],
)
def test_gguf_refuses_what_llama_cpp_cannot_do(octet, parts, words):
    write_random_llama("llama", vocab_size=len(NAMES))
    write(parts, "llama/tokenizer.json")
    assert words in octet.refuses("export", "llama", "out.gguf")
