"""Our ids against those of Hugging Face tokenizers."""

import random
import sys
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import pre_tokenizers as pre

PUBLISHED = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/roberta-base",  # its <mask> strips white space
]
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FRAGMENTS = [
    *["the", "The", " quick", "I'll", "WE'RE", "'s", "'S", "'ſ", "'", "don't", "naïve", "e\u0301"],
    *["你好", "世界。", "こんにちは", "한국어", "Привет", "مرحبا", "नमस्ते", "ภาษาไทย"],
    *["🙂", "👩\u200d👩\u200d👧", "🇫🇷", "❤\ufe0f", "1", "23", "4567", "3.14", "٣٤", "²", "Ⅷ", "½"],
    *[" ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", "\v", "\f", "\x1c", "\x85", "\xa0"],
    *["\u180e", "\u2003", "\u2028", "\u200b", "\u3000", "\ufeff", "\x00", "\x04", "\x7f", "\xad"],
    *["!", "...", "->", "(x)", "{}", "_", "/", "<", "<|", "|>", "<|endoftext|>", "<|im_start|>"],
    *["<s>", "</s>", "<mask>", "<left>", "<right>", "two words", "<a>", "<a>b", "b<c"],
]


def jumble(seed, count):
    chance = random.Random(seed)
    return "x" + "".join(chance.choices(FRAGMENTS, k=count))


def byte_level(**options):
    return pre.ByteLevel(**{"add_prefix_space": False, **options})


def after(*steps, **options):
    return pre.Sequence([*steps, byte_level(**options)])


STYLES = {
    "gpt2": byte_level(),
    "prefix space": byte_level(add_prefix_space=True),
    "smollm2": after(pre.Digits(individual_digits=True)),
    "numbers": after(pre.Digits(), add_prefix_space=True),
    "llama3": after(pre.Split(Regex(LLAMA3), "isolated"), use_regex=False),
    "own pattern": after(pre.Split(Regex(r"\s?\p{Lu}\p{Ll}*|\d{2}|\S\s"), "isolated")),
    "no pattern": byte_level(use_regex=False),
}


def assert_same_ids(octet, path, text, *flags):
    Path("text.txt").write_bytes(text.encode())
    ours = octet.json("tokenize", "text.txt", "--tokenizer", path, *flags)["ids"]
    reference = Tokenizer.from_file(str(path))
    theirs = reference.encode(text)
    if ours != theirs.ids:
        pairs = enumerate(zip([*ours, None], [*theirs.ids, None], strict=False))
        place = next(i for i, (our, their) in pairs if our != their)
        pytest.fail(f"token {place} differs, in {theirs.tokens[max(place - 3, 0) : place + 4]}")


@pytest.fixture(params=PUBLISHED)
def published(request):
    try:
        return hf_hub_download(request.param, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"{request.param} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def source_code(root):
    return "".join(path.read_text() for path in sorted(root.glob("code/data/**/*.c")))


@pytest.fixture(scope="module")
def unsplit():
    """Merges learnt across word boundaries, so that a boundary in the wrong place shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = byte_level(use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=8000, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([jumble(seed, 20) for seed in range(5000)], trainer)
    return tokenizer.to_str()


def test_published_on_shakespeare(octet, published, optional_data):
    assert_same_ids(octet, published, optional_data("tinyshakespeare.txt").read_text())


def test_published_on_source_code(octet, published, source_code):
    assert_same_ids(octet, published, source_code)


def test_published_on_scripts_emoji_digits_and_white_space(octet, published):
    assert_same_ids(octet, published, jumble(1, 150_000))


def test_published_on_long_runs(octet, published):
    runs = [run * 60_000 for run in ["a", " ", "\n", "7", "=", "ab", "語", " \n"]]
    runs.append("".join(random.Random(1).choices("etaoinshrdlu", k=60_000)))
    assert_same_ids(octet, published, "x".join(runs))


@pytest.mark.quick
@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_styles(octet, unsplit, style, ignore_merges):
    tokenizer = Tokenizer.from_str(unsplit)
    tokenizer.pre_tokenizer = STYLES[style]
    tokenizer.model.ignore_merges = ignore_merges
    tokenizer.add_special_tokens(["<|endoftext|>", "b<c"])
    tokenizer.add_tokens(["two words", "<a>", "<a>b", AddedToken("<left>", lstrip=True)])
    tokenizer.add_tokens([AddedToken("<right>", rstrip=True)])
    tokenizer.save("tokenizer.json")
    assert_same_ids(octet, "tokenizer.json", jumble(2, 150_000))


def test_every_character_of_unicode_14_is_classed_alike(octet):
    """Each character follows a, 1, ! and a tab, and joins the one that is of its own class."""
    spelling = pre.ByteLevel.alphabet()
    merges = [(left, right) for left in "a1!ĉ" for right in spelling]
    tokens = [*spelling, *("".join(merge) for merge in merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = byte_level()
    tokenizer.save("tokenizer.json")
    if unicodedata.unidata_version != "14.0.0":
        pytest.skip("only Python 3.11 lists the characters of Unicode 14")
    characters = map(chr, range(sys.maxunicode + 1))
    known = [c for c in characters if unicodedata.category(c) not in ("Cn", "Cs", "Co")]
    text = "".join(f"a{c}1{c}!{c}x\t{c}\t" for c in known)
    # It starts with all the control characters, as a binary file would.
    assert_same_ids(octet, "tokenizer.json", text, "--encoding=bytes")


def test_our_vocabulary_loads_and_compresses_as_well_as_theirs(octet, source_code):
    text = source_code + jumble(3, 5000).replace("<|endoftext|>", "")
    Path("corpus.txt").write_bytes(text.encode())
    octet.run("vocab", "corpus.txt", "--size", 2000, "--out", "tokenizer.json")
    assert_same_ids(octet, "tokenizer.json", text + jumble(4, 5000))
    ours = Tokenizer.from_file("tokenizer.json")
    assert ours.get_vocab_size() == 2000
    assert ours.decode(ours.encode(text).ids, skip_special_tokens=False) == text

    theirs = Tokenizer(models.BPE())
    theirs.pre_tokenizer = byte_level()
    trainer = trainers.BpeTrainer(
        vocab_size=1999, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    theirs.train_from_iterator([text], trainer)
    # The two differ only in how they break ties.
    assert len(ours.encode(text).ids) == pytest.approx(len(theirs.encode(text).ids), rel=0.005)


def test_parquet_that_duckdb_wrote(octet):
    import duckdb

    texts = ['line one\nline "two"', "naïve 你好 🙂", "back\\slash"]
    Path("fineweb-edu/sample/10BT").mkdir(parents=True)
    for i, text in enumerate(texts):
        table = duckdb.sql("SELECT ? AS text, 0.5 AS score", params=[text])
        table.write_parquet(f"fineweb-edu/sample/10BT/{i:03}_00000.parquet")
    ids = octet.json("tokenize", "fineweb-edu", "--tokenizer", "bytes")["ids"]
    assert bytes(ids).decode() == "".join(texts)
