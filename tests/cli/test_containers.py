"""The same rows in every container, compression and encoding, and which files are data."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from support import runs
from support.documents import BOM, documents, refusal, write, zstd

TEXTS = ['The tide, "high";\nrose.', " naïve\t你好 🙂 ", "a\\b {[,", '5" nails']
EXPECTED = [text.encode() for text in TEXTS]
ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
CHATS = [
    {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}]}
    for text in TEXTS
]
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
    ".zst": zstd,
}
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + random.Random(1).randbytes(300)


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue().encode()


def parquet(rows, **options):
    arrow = pytest.importorskip("pyarrow")
    file = io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(
        arrow.Table.from_pylist(rows), file, **options
    )
    return file.getvalue()


CONTAINERS = {
    "a.jsonl": jsonl,
    "a.json": lambda rows: json.dumps(rows).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode(),
    "objects.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
    "array.jsonl": lambda rows: BOM + json.dumps(rows, indent=1).replace("\n", "\r\n").encode(),
    "array": lambda rows: json.dumps(rows, indent=1).encode(),
    "a.csv": table,
    "a.tsv": lambda rows: table(rows, delimiter="\t"),
    "a [1].parquet": parquet,
}


@pytest.fixture
def saved(octet):
    """Writes rows in a container, or skips the test if that needs DuckDB and there is none."""

    def save(name, rows, suffix=""):
        beside = octet.program.with_name("duckdb")
        if name.endswith(".parquet") and not (beside.exists() or os.environ.get("OCTET_DUCKDB")):
            pytest.skip("`scripts/setup full` installs DuckDB")
        return write(name + suffix, PACKERS[suffix](CONTAINERS[name](rows)))

    return save


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("name", CONTAINERS)
def test_rows_in_any_container(octet, saved, name, suffix):
    assert documents(octet, saved(name, ROWS, suffix)) == EXPECTED


@pytest.mark.parametrize("name", CONTAINERS)
def test_rows_that_straddle_the_parts_in_which_a_file_is_read(octet, saved, name):
    choose = random.Random(1).choices
    texts = ["".join(choose('a"\\,\t\n\r é🙂{]', k=size)) for size in [150_000, *[30] * 5000]]
    found = documents(octet, saved(name, [{"text": text, "n": "1"} for text in texts]))
    assert found == [text.encode() for text in texts]


@pytest.mark.parametrize("name", ["a.json", "indented.json", "a [1].parquet"])
def test_chats_give_the_same_ids_in_any_container(octet, saved, root, name):
    def ids(path):
        return octet.json("tokenize", path, "--tokenizer", root / "tests/data/samples")

    assert ids(saved(name, CHATS)) == ids(saved("a.jsonl", CHATS))


def test_jsonl_named_json_with_a_long_first_line(octet):
    long = "x" * 300_000
    path = write("a.json", jsonl([{"text": long}, *ROWS]))
    assert documents(octet, path) == [long.encode(), *EXPECTED]


def test_numbers_that_only_python_writes(octet):
    rows = [{"a": [float(word)], "b": -(2**70), "text": word} for word in ["NaN", "inf", "-inf"]]
    for name in ["a.jsonl", "a.json"]:
        assert documents(octet, write(name, CONTAINERS[name](rows))) == [b"NaN", b"inf", b"-inf"]


SPREADSHEETS = {
    "marked": BOM + table(ROWS),
    "semicolons": table(ROWS, delimiter=";"),
    "tabs": table(ROWS, delimiter="\t"),
    "declared": b"sep=;\r\n" + table(ROWS, delimiter=";"),
    "all quoted": table(ROWS, quoting=csv.QUOTE_ALL),
    "returns": table(ROWS, quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "unended": table(ROWS).rstrip(),
    "titles": b'"Tides, 2024",\r\n,\r\n\r\n' + table(ROWS),
    "empty rows": table(ROWS, lineterminator="\r\n,\r\n  \r\n\r\n"),
    "empty columns": table(ROWS, lineterminator=",,\r\n"),
    "unnamed index": table(ROWS).replace(b"id", b"", 1),
    "header's case": table(ROWS).replace(b"text", b"Text ", 1),
    "short rows": table(ROWS).replace(b"text", b"text,note", 1),
    "joined": BOM + table(ROWS[:2]) + BOM + table(ROWS[2:]),
    "one column": table([{"text": text} for text in TEXTS]),
    "bare quote": table(ROWS[:3]) + b'3,5" nails',
    "typed": table(ROWS, quoting=csv.QUOTE_ALL).replace(b'","', b'", "'),
}


@pytest.mark.parametrize("form", SPREADSHEETS)
def test_csv_as_spreadsheets_save_it(octet, form):
    assert documents(octet, write("a.CSV", SPREADSHEETS[form])) == EXPECTED


def test_a_single_column_keeps_its_commas(octet):
    assert documents(octet, write("a.csv", b"text\none, two; three\n")) == [b"one, two; three"]


FAULTS = [
    ("a.csv", b"id,kind\n1,text\n2,text\n", 'a.csv: row 2: there is no field "text" among {id, k'),
    ("a.csv", b"id,text\r\n\r\n1,a,b\r\n", "a.csv: row 3: it has more cells than the header"),
    ("a.csv", b'id,text\n1,"a\n2,b\n', "a.csv: row 2: a cell's opening quote is never closed"),
    ("a.tsv", b'id\ttext\n1\t"Go," I said\n', "a.tsv: row 2: a cell goes on after its closing"),
    ("a.csv", b"id,text\n1,a\nb\n", "a.csv: row 3: it has one cell, and the header more"),
    ("a.csv", b"text,Text\na,b\n", 'a.csv has two columns named "text"'),
    ("a.json", b'[{"text": "a"}, {"text": b}]', "a.json: row 2: the row is not valid JSON"),
    ("a.json", b'[{"text": "a"},', "a.json: row 2: the file is truncated"),
    ("a.json", b'[{"text": "a\n"}]', "a.json: row 1: a string is not closed"),
    ("a.json", b'["a", "b"]', "a.json: row 1: it is not a JSON object"),
    ("a.json", b'{\n"data": [{"text": "a"}]}', 'there is no field "text" among {data}'),
    ("a.png", PNG, "a.png is not text"),
    ("a.png.gz", gzip.compress(PNG), "a.png.gz is not text"),
    ("a.pdf", b"%PDF-1.4\n1 0 obj\n", "a.pdf is not text"),
    (
        "a.txt",
        b"x" * 99_999 + b"\xe9t\xe9",
        "a.txt is not UTF-8: it has the byte 0xe9 at offset 99999",
    ),
    (
        "a.txt",
        "été".encode()[:-1],
        "the byte 0xc3 at offset 3; name its encoding with data.encoding",
    ),
]


@pytest.mark.parametrize(("name", "data", "words"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_bad_file_is_named(octet, name, data, words):
    assert words in refusal(octet, write(name, data))


@pytest.mark.parametrize("suffix", [".gz", ".xz", ".bz2"])
def test_packed_files_may_be_joined_or_empty_but_not_damaged(octet, suffix):
    pack, name = PACKERS[suffix], f"a.jsonl{suffix}"
    packed = pack(jsonl(ROWS[:1])) + pack(jsonl(ROWS[1:]))
    assert documents(octet, write(f"empty.txt{suffix}", pack(b"")), write(name, packed)) == EXPECTED
    assert f"{name} is truncated" in refusal(octet, write(name, packed[:-3]))
    damaged = bytearray(packed)
    damaged[-6 if suffix == ".gz" else -30] ^= 1  # gzip's checksum
    assert "corrupt" in refusal(octet, write(name, damaged))


@pytest.mark.parametrize("suffix", [".gz", ".xz", ".bz2", ".zst"])
def test_a_file_that_unpacks_past_the_limit_is_refused(octet, suffix):
    path = write(f"a.jsonl{suffix}", PACKERS[suffix](b'{"text":"a"}\n' * 250_000) * 100)
    assert "unpacks to more than 256 MiB and 250 times its size" in refusal(octet, path)


def test_parquet_that_is_piped_damaged_or_without_its_library(octet, saved):
    data = Path(saved("a [1].parquet", ROWS)).read_bytes()
    flags = ["--tokenizer=bytes", "--document-token=255", "--json"]
    piped = subprocess.check_output(octet.command("tokenize", "-", *flags), input=data)
    assert bytes(json.loads(piped)["ids"]).split(b"\xff") == EXPECTED
    assert "b.parquet cannot be read as Parquet" in refusal(octet, write("b.parquet", data[:-9]))
    message = refusal(octet, "a [1].parquet", env=os.environ | {"OCTET_DUCKDB": "./none.so"})
    assert "conda-forge libduckdb" in message


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "utf-16", "utf-16-be", "shift_jis"])
def test_text_in_the_encoding_that_is_named(octet, encoding):
    text = "Прилив and tide. " * 9000
    flag = f"--encoding={encoding.replace('16-', '16')}"
    files = {"d/a.txt": text, "d/b.csv": f"id;text\n1;{text}", "d/c.json": f'[{{"text":"{text}"}}]'}
    for name, content in files.items():
        assert "data.encoding" in refusal(octet, write(name, content.encode(encoding)))
    write("d/marked.txt", BOM + text.encode())
    write("d/z.png", PNG)
    assert documents(octet, "d", flag) == [text.encode()] * 4


def test_raw_bytes_and_unknown_encodings(octet):
    files = {"d/a.csv": b"text\n\xe9", "d/b.png": PNG.replace(b"\xff", b"")}
    for name, content in files.items():
        write(name, content)
    assert documents(octet, "d", "--encoding=bytes") == list(files.values())
    assert "`iconv -l` lists" in refusal(octet, "d", "--encoding=klingon")


def test_every_command_reads_them_alike(octet, tiny):
    rows = [{"text": line} for line in Path("text.txt").read_text().splitlines() if line]
    write("a.jsonl", jsonl(rows))
    write("b.csv.gz", gzip.compress(table(rows, delimiter=";").decode().encode("latin-1")))

    def results(name, *encoding):
        flag = [f"--{setting.removeprefix('data.')}" for setting in encoding]
        run = f"run-{name}"
        octet.run("vocab", name, "--size=270", f"--out={name}.tokens", *flag)
        trained = octet.json("train", tiny, "--data", name, f"run.dir={run}", *encoding)
        probe = ["--tokens=16", "--samples=1", *encoding]
        return (
            Path(f"{name}.tokens").read_text(),
            trained["val_loss"],
            octet.json("eval", run, "--data", name)["loss"],
            octet.json("eval", run, "--data", "a.jsonl")["loss"],
            octet.json("precision", run, "--data", name, *probe)["rows"],
        )

    assert results("b.csv.gz", "data.encoding=latin-1") == results("a.jsonl")


def test_what_is_not_text_is_left_out_of_a_folder_and_listed(octet):
    others = {
        "d/a.png": PNG,
        "d/b.pyc": b"\xa7\r\r\n" + bytes(12) + b"\xe3" + bytes(20),
        "d/c.pdf": b"%PDF-1.4\n",
        "d/package.json": b'{\n "name": "tides"\n}\n',
        "d/program": Path(sys.executable).read_bytes()[:9000],
    }
    for name, content in others.items():
        write(name, content)
    assert "d/a.png is not text" in refusal(octet, "d")
    write("d/e.txt.gz", gzip.compress(b"tide"))
    for name in ["d", "d/*"]:
        assert documents(octet, name) == [b"tide"]
        assert (
            ", ".join(others) in octet.run("tokenize", name, "--tokenizer=bytes", "--json").stderr
        )
    assert "d/program is not text" in refusal(octet, "d", "d/program")
    write("d/f.txt", "marée".encode("latin-1"))
    assert "d/f.txt is not UTF-8" in refusal(octet, "d")


def test_a_data_sets_card_is_not_data(octet):
    write("d/README.md", b"# Tides")
    write("d/data/train.jsonl", jsonl(ROWS))
    assert documents(octet, "d") == EXPECTED


def test_each_file_is_read_once(octet):
    write("d/0.txt", b"zero")
    write("d/e/1.txt", b"one")
    Path("d/link.txt").symlink_to("0.txt")
    os.link("d/e/1.txt", "hard.txt")
    for names in [["d/**/*"], ["d", "d/0.txt"], ["d/0.txt", "./d/", "hard.txt"]]:
        assert documents(octet, *names) == [b"zero", b"one"]


def test_no_file_is_both_trained_on_and_validated(octet, tiny):
    write("e/train.txt", b"t" * 300)
    write("e/val.txt", b"v" * 100)
    for train, val in [("e", "e/val.txt"), ("e/*", "./e/v*"), ("e/train.txt", "e")]:
        done = octet.run("train", tiny, "--dry-run", f"data.train={train}", f"data.val={val}")
        assert "300 tokens to train on" in done.stderr
        assert "100 to validate" in done.stderr
    assert "e/train.txt is in both" in octet.refuses("train", tiny, "data.train=e", "data.val=e")


@pytest.mark.parametrize(("name", "suffix"), [("a.csv", ".gz"), ("a.json", ".zst")])
def test_a_failed_allocation_is_an_error_and_never_other_rows(octet, saved, name, suffix):
    path = saved(name, ROWS[:2], suffix)

    def run(place):
        command = [octet.program.with_name("octet-faulty"), "tokenize", path, "--tokenizer=bytes"]
        fault = {"OCTET_FAULT": f"allocation {place}", "ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run(
            [*command, "--threads=1", "--json"], env=os.environ | fault, capture_output=True
        )

    whole = run(0)
    for place in range(1, int(whole.stderr.split()[-1]) + 1):
        done = run(place)
        if done.returncode == 0:
            assert done.stdout == whole.stdout
        else:
            assert (done.returncode, b"memory" in done.stderr.lower()) == (1, True), done.stderr


def test_a_run_from_before_data_encoding_keeps_its_tokens(octet, tiny):
    write("text.txt", Path("text.txt").read_text().encode("latin-1"))
    octet.run("train", tiny, "data.encoding=bytes", "run.dir=whole")
    octet.run("train", tiny, "data.encoding=bytes", "run.stop_after=2")
    state = runs.state()
    del state["settings"]["data.encoding"]
    runs.edit_state(settings=state["settings"], checksums=None)
    octet.run("train", tiny, "--resume", "run.stop_after=4")
    octet.run("train", tiny, "--resume")
    assert runs.model_bytes("run") == runs.model_bytes("whole")
