"""octet tokenize and octet vocab, and the ways in which documents may be spelt."""

import json
import resource
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest
from support.documents import BOM, documents, refusal, write, zstd

END = 279  # <|endoftext|> in the sample tokenizer
TEXTS = ["The tide\nrose.", "naïve 你好 🙂", "a\0b"]
LINES = [json.dumps({"id": 2**70, "text": text}, ensure_ascii=False).encode() for text in TEXTS]
JSONL = b"\n".join(LINES) + b"\n"


@pytest.fixture
def sample(root):
    return root / "tests/data/samples/tokenizer.json"


SPELLINGS = {
    "clean.jsonl": lambda: JSONL,
    "marked.jsonl": lambda: BOM + JSONL,
    "joined.jsonl": lambda: b"".join(BOM + line + b"\n" for line in LINES),
    "crlf.jsonl": lambda: JSONL.replace(b"\n", b"\r\n"),
    "blank.jsonl": lambda: b"\n \t\r\n" + JSONL.replace(b"\n", b'\n\n{"text": ""}\n'),
    "unended.jsonl": lambda: JSONL[:-1],
    "escaped.ndjson": lambda: "\n".join(json.dumps({"text": text}) for text in TEXTS).encode(),
    "mes données [1]/été 2.JSONL": lambda: JSONL,
    "returns.jsonl": lambda: JSONL.replace(b"\n", b"\r"),
    "dump.json": lambda: JSONL,
    "dump": lambda: JSONL,
    "packed.jsonl.zst": lambda: zstd(BOM + JSONL),
    "frames.jsonl.zst": lambda: zstd(JSONL[:9]) + zstd(JSONL[9:], "--long=31"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_jsonl_in_any_spelling(octet, name):
    assert documents(octet, write(name, SPELLINGS[name]())) == [text.encode() for text in TEXTS]


def test_standard_input_and_another_field(octet):
    lines = '{"body": "one", "text": "no"}\n{"body": "two"}'
    assert documents(octet, "-", "--field=body", stdin=lines) == [b"one", b"two"]
    assert "standard input:2: " in refusal(octet, "-", stdin=lines)


def test_text_is_kept_as_it_is_but_for_a_byte_order_mark(octet):
    text = '{"text": "a"}\r\n\r\nété\0 '.encode()
    names = [write("a.txt", BOM + text), write("b.txt.zst", zstd(text))]
    assert documents(octet, *names) == [text, text]


def test_folders_and_globs_are_read_in_the_order_of_names(octet):
    for name in ["d/b.txt", "d/a/z.md", "d/a/deep/c.txt", "d/.hidden", "d/.git/x"]:
        write(name, name.encode())
    write("d/empty.txt", b"")
    write("d/empty.jsonl", BOM)
    Path("d/a/loop").symlink_to("..")
    assert documents(octet, "d") == [b"d/a/deep/c.txt", b"d/a/z.md", b"d/b.txt"]
    Path("d/a/loop").unlink()
    assert documents(octet, "d/*.txt", "d/a/*.md") == [b"d/b.txt", b"d/a/z.md"]
    assert documents(octet, "d/**/*.txt") == [b"d/b.txt", b"d/a/deep/c.txt"]
    assert "no file matches d/*.csv" in refusal(octet, "d/*.csv")
    assert "holds no text" in refusal(octet, "d/empty.*")


FAULTS = [
    ("a.jsonl", JSONL + b'\n{"text": "x\n', "a.jsonl:5: the line is not valid JSON: column"),
    ("a.jsonl", b'{"id": 1, "body": "x"}', 'a.jsonl:1: there is no field "text" among {id, body}'),
    ("a.json", b'{"body": "x"}\n{"body": "y"}', 'a.json:1: there is no field "text"'),
    ("a.jsonl", b'{"text": null}', 'a.jsonl:1: the field "text" is not a string'),
    ("a.jsonl", JSONL + b'[{"text": "x"}]', "a.jsonl:4: the line is a JSON array"),
    ("a.jsonl", JSONL.decode().encode("utf-16"), "a.jsonl is not UTF-8: it starts as UTF-16"),
    ("a.jsonl", JSONL.decode().encode("utf-16-le"), "a.jsonl is not UTF-8: it starts with a zero"),
    ("a.txt", "The tide".encode("utf-16-be"), "UTF-16 needs data.encoding"),
    ("a.txt", "The tide".encode("utf-32"), "a.txt is not UTF-8: it starts as UTF-16 or UTF-32"),
    ("a.txt.zst", b"plain", "a.txt.zst is not a zstd file"),
    ("a.bin", b"\1\0", "a.bin holds tokens"),
]


@pytest.mark.parametrize(("name", "data", "words"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_bad_input_is_named(octet, name, data, words):
    assert words in refusal(octet, write("good.txt", b"text"), write(name, data))


def test_damaged_zstd_is_named(octet):
    packed = zstd(JSONL * 50)
    assert "a.txt.zst is truncated" in refusal(octet, write("a.txt.zst", packed[:-1]))
    damaged = packed[:-1] + bytes([packed[-1] ^ 1])
    assert "a.txt.zst is corrupt" in refusal(octet, write("a.txt.zst", damaged))


def test_the_first_bad_line_of_a_long_file_is_named_on_any_number_of_threads(octet):
    lines = [b'{"text": "%s"}' % (b"word " * 40)] * 8000
    lines[0] = b'{"text": "%s"}' % (b"x" * 700_000)
    lines[5000:] = [b"{broken" + b" " * 200] * 3000
    write("a.jsonl", b"\n".join(lines))
    for threads in [1, 4]:
        assert "a.jsonl:5001: " in refusal(octet, "a.jsonl", f"--threads={threads}")


def test_end_of_text_separates_documents(octet, sample):
    def ids(*names):
        return octet.json("tokenize", *names, "--tokenizer", sample.parent)["ids"]

    first, second = ids(write("a.txt", b"The tide")), ids(write("b.txt", b"the boats"))
    assert END not in first
    assert ids("a.txt", "b.txt") == [*first, END, *second]


def test_shards_are_zstd_and_the_same_for_any_threads_and_chunks(octet, sample):
    text = "".join(f"The tide {i}  lifts the boats'\n\n" for i in range(40_000))
    write("a.txt", text.encode())
    write("whole.jsonl", json.dumps({"text": text}).encode())  # a line is never cut
    shards = {}
    for name, threads in [("a.txt", 1), ("a.txt", 3), ("whole.jsonl", 2)]:
        flags = ["--tokenizer", sample, "--out", threads, "--threads", threads]
        result = octet.json("tokenize", name, *flags, "--shard-tokens=300k")
        shards[threads] = [path.read_bytes() for path in sorted(Path(str(threads)).iterdir())]
        assert (result["documents"], result["shards"]) == (1, len(shards[threads]))
    assert len(shards[1]) > 1
    assert shards[1] == shards[3] == shards[2]
    ids = [*octet.json("tokenize", "a.txt", "--tokenizer", sample)["ids"], END]
    assert result["tokens"] == len(ids)
    assert zstd(b"".join(shards[1]), "-d") == struct.pack(f"<{len(ids)}H", *ids)


def test_finished_shards_are_never_overwritten(octet):
    octet.run("tokenize", write("a.txt", b"text"), "--tokenizer=bytes", "--out=shards")
    assert "shards already holds shards" in refusal(octet, "a.txt")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_usable_and_can_be_repeated(octet, stop):
    flags = ["--tokenizer=bytes", "--out=shards", "--shard-tokens=100k", "--threads=1"]
    with subprocess.Popen(
        octet.command("tokenize", "-", *flags),
        stdin=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdin.write(b'{"text": "%s"}\n' % (b"x" * 1000) * 1000)
        process.stdin.flush()
        while process.poll() is None and not Path("shards/000001.tokens.zst").exists():
            time.sleep(0.01)
        process.send_signal(stop)
        assert process.wait() == -stop
    write("run.cfg", b"[data]\ntrain = shards\n")
    assert "shards are incomplete" in octet.refuses("train", "run.cfg")
    octet.run("tokenize", write("a.txt", b"text"), *flags)
    assert [path.name for path in Path("shards").iterdir()] == ["000000.tokens.zst"]


def test_a_full_disk_leaves_nothing(octet, root):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    flags = ["--tokenizer=bytes", "--out=shards"]
    done = octet.run("tokenize", root / "code/data", *flags, status=1, preexec_fn=limit_files)
    assert "cannot write shards/000000.tokens.zst" in done.stderr
    assert not Path("shards").exists()


def changed(sample, path, value):
    """Writes the sample tokenizer with one value replaced."""
    tokenizer = place = json.loads(sample.read_text())
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    return write("tokenizer.json", json.dumps(tokenizer).encode())


def split(pattern, behavior="Isolated"):
    first = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}
    last = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [first, last]}


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (["model", "type"], "Unigram", '"Unigram" is not supported'),
        (["model", "byte_fallback"], True, '"byte_fallback" is not supported'),
        (["model", "dropout"], 0.1, '"dropout" is not supported'),
        (["model", "end_of_word_suffix"], "</w>", '"end_of_word_suffix" is not supported'),
        (["normalizer"], {"type": "Precompiled"}, '"Precompiled" is not supported'),
        (["pre_tokenizer"], {"type": "Whitespace"}, '"Whitespace" is not supported'),
        (["pre_tokenizer"], None, 'without the pre-tokenizer "ByteLevel"'),
        (["pre_tokenizer"], split(" ", "Removed"), '"Removed" is not supported'),
        (["pre_tokenizer"], split(r"\w+"), r'"\w" in the split pattern'),
        (["pre_tokenizer"], split(r"\p{N}{1,3}+"), '"+" in the split pattern'),
        (["pre_tokenizer"], split("a*"), "can match empty text"),
        (["pre_tokenizer"], split("(a"), "is not valid"),
        (["added_tokens", 0, "single_word"], True, '"single_word" is not supported'),
        (["added_tokens", 0, "id"], 5, "has the id 5"),
        (["model", "merges", 0], "x y", 'needs the token "xy"'),
        (["model", "merges", 0], 7, "merge 1 is not a pair"),
        (["model", "vocab", "a"], 98, "two tokens have the id 98"),
        (["model", "vocab", "a"], -1, 'the id of the token "a"'),
        (["model"], 1, "model.vocab or model.merges is missing"),
    ],
)
def test_a_tokenizer_that_needs_more_is_refused_by_name(octet, sample, path, value, words):
    tokenizer = changed(sample, path, value)
    message = octet.refuses("tokenize", write("a.txt", b"a"), "--tokenizer", tokenizer, "--json")
    assert "tokenizer.json: " in message
    assert words in message


def test_tokenizer_options_that_change_the_ids(octet, sample):
    def run(text, path, value):
        tokenizer = changed(sample, path, value)
        done = octet.run("tokenize", write("a.txt", text), "--tokenizer", tokenizer, "--json")
        return json.loads(done.stdout)["ids"], done.stderr

    model = json.loads(sample.read_text())["model"]
    the = model["vocab"]["Ġthe"]
    pairs = [merge.split() for merge in model["merges"]]
    assert run(b" the", ["model", "merges"], pairs)[0] == [the]
    assert run(b"the", ["pre_tokenizer", "add_prefix_space"], True)[0] == [the]
    assert run(b" the", ["model", "merges"], [])[0] == list(b" the")
    assert run(b" the", ["model"], {**model, "merges": [], "ignore_merges": True})[0] == [the]
    del model["vocab"]["Ą"]  # the byte 4
    ids, messages = run(b"\4 the\4", ["model"], model)
    assert ids == [the]
    assert "left out 2 bytes" in messages


def test_vocab_has_the_size_asked_for_on_any_number_of_threads(octet, root):
    for threads in [1, 3]:
        flags = ["--size=600", f"--out=new/{threads}.json", f"--threads={threads}"]
        assert octet.json("vocab", root / "code/data", *flags) == {"vocab_size": 600}
    assert Path("new/1.json").read_bytes() == Path("new/3.json").read_bytes()
    vocab = json.loads(Path("new/1.json").read_text())["model"]["vocab"]
    assert sorted(vocab.values()) == list(range(600))
    text = write("a.txt", b" Status<|endoftext|>")
    ids = octet.json("tokenize", text, "--tokenizer=new/1.json")["ids"]
    assert ids == [vocab["ĠStatus"], 599]


def test_vocab_for_chat(octet):
    text = write("a.txt", b"<|im_start|>abab<|im_end|><|endoftext|>")
    octet.run("vocab", text, "--size=260", "--out=t.json", "--chat")
    assert octet.json("tokenize", text, "--tokenizer=t.json")["ids"] == [258, 256, 256, 259, 257]
    assert "259" in octet.refuses("vocab", text, "--size=258", "--out=u.json", "--chat")


def test_vocab_says_what_it_cannot_do(octet):
    write("a.txt", b"abab")
    assert "fewer than --size" in octet.run("vocab", "a.txt", "--size=300", "--out=t.json").stderr
    assert json.loads(Path("t.json").read_text())["model"]["merges"] == ["a b", "ab ab"]
    assert "257" in octet.refuses("vocab", "a.txt", "--size=256", "--out=u.json")
    assert "one of the inputs" in octet.refuses("vocab", "a.txt", "--size=300", "--out=./a.txt")
    assert "no text" in octet.refuses("vocab", write("b.txt", b""), "--size=300", "--out=u.json")
