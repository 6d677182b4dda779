"""Checks and times octet on this machine's GPUs, in under 8 minutes.

It runs from the bundle that scripts/gpu-bundle builds, goes on after a failure, and ends with one
table. The exit status is 1 if any check failed.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parent.parent
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
TOTAL_SECONDS = 470

FORMATS = {
    "fp32": "precision.matmul=fp32 precision.attention=fp32",
    "bf16": "precision.matmul=bf16 precision.attention=bf16",
    "fp16": "precision.matmul=fp16 precision.attention=fp16",
    "fp16 sums": "precision.matmul=fp16 precision.attention=fp16 precision.accumulate=fp16",
    "int8": "precision.matmul=int8 precision.attention=bf16",
    "int8 rotated": "precision.matmul=int8 precision.attention=bf16 precision.rotate=true",
    "fp8": "precision.matmul=fp8 precision.attention=fp8",
    "fp8 e5m2": "precision.matmul=fp8 precision.attention=fp8 precision.gradients=e5m2",
}

# Between them these use every collective, and every kernel of compression.
EXCHANGES = {
    "sharded": "distributed.shard_optimizer=true",
    "int8": "distributed.compress=int8",
    "sign": "distributed.compress=sign",
    "sync bf16": "distributed.sync_every=4 distributed.compress=bf16",
}

# On the CPU, int8 and fp8 end the short run within 0.005 of fp32, and a model that has not learned
# is about 2 above them.
VAL_LOSS_TOLERANCE = 0.05
PRECISION_TOLERANCE = 0.2  # of the CPU's gradient_bp
PRECISION_FLOOR_BP = 1  # under this there is only the order of fp32 sums

# Refusals that tell of the card, not of a fault.
CARD_LIMITS = ("needs compute capability", "training needs")
RANKS_DIFFER = "no longer those of rank 0"


@dataclass(frozen=True)
class Sizes:
    """The arguments that decide how long each kind of check takes."""

    selftest: str = "--thorough"
    precision: str = ""
    training: str = "model.dims=e128h1d4w64 train.batch=16 train.length=64 train.steps=150"
    ranks: str = (
        "model.dims=e128h1d2w64 train.batch=16 train.length=32 train.steps=40"
        " data.val_fraction=0.01"
    )
    matmuls: str = "model.dims=e1280h20d2w1024 train.batch=8 data.vocab_size=256"
    step: str = ""
    patience: int = 1  # multiplies every time limit


TINY = "model.dims=e128h1d1w16 train.length=16"
REHEARSAL = Sizes(
    selftest="--filter copy",
    precision="precision.matmul=int8 precision.attention=bf16",
    training=f"{TINY} train.batch=1 train.steps=3 data.val_fraction=0.0001",
    ranks=f"{TINY} train.batch=2 train.steps=3 data.val_fraction=0.0001",
    matmuls=f"{TINY} train.batch=1 data.vocab_size=256",
    step=f"{TINY} train.batch=1 data.vocab_size=256",
    patience=100,  # an emulated GPU can be very slow
)


class FailedError(Exception):
    """The check found something wrong."""


class SkippedError(Exception):
    """This machine cannot run the check."""


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def row_name(row: dict[str, Any]) -> str:
    return " ".join(row[key] for key in ("params", "state", "matmul", "attention"))


def library_path() -> str:
    """LD_LIBRARY_PATH, and then the folders of PyTorch's cuBLASLt and NCCL, and the toolkit's."""
    patterns = ("nvidia/*/lib/libcublasLt.so*", "nvidia/*/lib/libnccl.so*")
    found = [file for path in sys.path for pattern in patterns for file in Path(path).glob(pattern)]
    folders = [*(file.parent for file in found), TOOLKIT / "lib64"]
    return ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, folders)]))


def own_kernels(program: Path) -> list[str]:
    """The mangled names under which the program registers its kernels. cuBLASLt is not in it."""
    names = re.findall(rb"\0(_Z\w+)(?=\0)", program.read_bytes())
    return sorted({name.decode() for name in names if b"__device_stub" not in name})


class Checks:
    """Each public method is a check. It returns a few words for the table, or raises."""

    def __init__(self, octet: Path, sizes: Sizes, folder: Path) -> None:
        self.program = octet
        self.sizes = sizes
        self.folder = folder
        self.deadline = 0.0
        self.cpu_val_loss: float | None = None
        self.runs = 0

    @contextmanager
    def _start(
        self, command: Sequence[str | Path], variables: dict[str, str]
    ) -> Iterator["subprocess.Popen[str]"]:
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            cwd=self.folder,
            env=os.environ | {"LD_LIBRARY_PATH": library_path()} | variables,
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started

    def _finish(self, process: "subprocess.Popen[str]") -> str:
        """Gives the standard output of a process that must succeed before the deadline."""
        output, messages = process.communicate(timeout=self.deadline - time.monotonic())
        if RANKS_DIFFER in messages:
            raise FailedError("the ranks ended with different weights")
        if process.returncode == 0:
            return output
        print(output[-4000:], messages[-4000:], sep="", end="")
        reason = last_line(messages) or last_line(output) or f"exit status {process.returncode}"
        if any(limit in reason for limit in CARD_LIMITS):
            raise SkippedError(reason)
        raise FailedError(reason)

    def _run(self, *command: str | Path, show: bool = False) -> str:
        print("$", *command, flush=True)
        with self._start(command, {}) as process:
            output = self._finish(process)
        print(output if show else "", end="")
        return output

    def _command(self, words: str, *paths: str | Path, device: str) -> list[str | Path]:
        command, *rest = words.split()
        return [self.program, command, *paths, *rest, f"run.device={device}", "--json"]

    def _octet(self, words: str, *paths: str | Path, device: str = "cuda") -> Any:
        return json.loads(self._run(*self._command(words, *paths, device=device)))

    def _training(self, words: str, device: str) -> list[str | Path]:
        """The command for a short run into a new folder."""
        self.runs += 1
        config = self.folder / "short.cfg"
        config.write_text(f'[data]\ntrain = "{BUNDLE / "text.txt"}"\n[optimizer]\nlr = 0.02\n')
        return self._command(f"train {words} run.dir=run-{self.runs}", config, device=device)

    def _train(self, name: str, device: str = "cuda") -> Any:
        command = self._training(f"{self.sizes.training} {FORMATS[name]}", device)
        return json.loads(self._run(*command))

    def _bench(self, words: str) -> Any:
        return self._octet(f"bench {words}", BUNDLE / "cfg" / "speed-1.5b.cfg")

    def selftest(self) -> str:
        result = self._octet(f"selftest {self.sizes.selftest}")
        return f"{result['passed']} cases on {result['device']}"

    def ptx(self) -> str:
        return last_line(self._run(BUNDLE / "bin" / "compare_ptx", show=True))

    def sanitizer(self, tool: str, cases: str) -> str:
        sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{TOOLKIT}/bin")
        if sanitizer is None:
            raise SkippedError("compute-sanitizer is not installed")
        # It reports false reads in cuBLAS's kernels (6196059 in NVIDIA's release notes).
        kernels = own_kernels(self.program)
        if not kernels:
            raise FailedError(f"found no kernels in {self.program}")
        options = ["--tool", tool, "--error-exitcode", "1"]
        options += [word for name in kernels for word in ("--kernel-name", f"kne={name}")]
        selftest = ["selftest", "--filter", cases, "run.device=cuda"]
        print(f"$ {sanitizer} --tool {tool}, for {len(kernels)} kernels:", *selftest, flush=True)
        with self._start([sanitizer, *options, self.program, *selftest], {}) as process:
            return last_line(self._finish(process)).strip("= ")

    def precision(self) -> str:
        def table(device: str) -> dict[str, Any]:
            rows = self._octet(f"precision {self.sizes.precision}", device=device)["rows"]
            return {row_name(row): row for row in rows}

        # The row of a device's own default formats may be in its table alone.
        cpu = table("cpu")
        gpu = {name: row for name, row in table("cuda").items() if name in cpu}
        print("params state matmul attention    forward_bp    step_bp  gradient_bp   on the CPU")
        worst = 0.0
        for name, row in gpu.items():
            ours, theirs = row["gradient_bp"], cpu[name]["gradient_bp"]
            if ours is None:
                raise FailedError(f"{name} has no finite gradient")
            figures = f"{row['forward_bp']:10.3g} {row['step_bp']:10.3g} {ours:12.4g}"
            print(f"{name:32} {figures} {theirs:12.4g}")
            worst = max(worst, (ours - theirs) / max(theirs, PRECISION_FLOOR_BP))
        summary = f"{len(gpu)} rows; gradient_bp at most {worst:.0%} over the CPU's"
        if worst > PRECISION_TOLERANCE or not gpu:
            raise FailedError(summary)
        return summary

    def training(self, name: str) -> str:
        val_loss = self._train(name)["val_loss"]
        if self.cpu_val_loss is None:
            self.cpu_val_loss = self._train("fp32", device="cpu")["val_loss"]
        summary = f"val_loss {val_loss:.4f}; {self.cpu_val_loss:.4f} in fp32 on the CPU"
        if abs(val_loss - self.cpu_val_loss) > VAL_LOSS_TOLERANCE:
            raise FailedError(summary)
        return summary

    def tuning(self) -> str:
        """Measures outliers and checks the formats a layer at a time, and then fine-tunes."""
        start = self.folder / self._train("fp32", device="cpu")["dir"]
        words = f"{self.sizes.training} model.init={start} precision.rotate=true"
        gpu, cpu = (json.loads(self._run(*self._training(words, kind))) for kind in ("cuda", "cpu"))
        config = (self.folder / gpu["dir"] / "config.cfg").read_text()
        if "\nmatmul = int8\n" not in config:
            raise FailedError("the check found int8 unsafe for a model without outliers")
        summary = f"val_loss {gpu['val_loss']:.4f} in int8; {cpu['val_loss']:.4f} on the CPU"
        if abs(gpu["val_loss"] - cpu["val_loss"]) > VAL_LOSS_TOLERANCE:
            raise FailedError(summary)
        return summary

    def _count_gpus(self) -> int:
        try:
            self._octet("selftest", device=f"cuda:{2**31 - 1}")
        except FailedError as error:
            if last := re.search(r"the last one here is cuda:(\d+)", str(error)):
                return int(last[1]) + 1
            raise
        raise FailedError("a GPU that cannot exist was opened")

    def _train_ranks(self, ranks: int, words: str, device: str) -> Any:
        """Starts the ranks as torchrun would. They meet through files, in place of MPI."""
        command = self._training(f"run.threads=1 {words}", device)
        print(f"$ {ranks} times", *command, flush=True)
        mail = tempfile.mkdtemp(dir=self.folder)
        job = {"TORCHELASTIC_RUN_ID": "gpu-check", "WORLD_SIZE": str(ranks)}
        job |= {"OCTET_MAIL": mail, "OCTET_ALONE": "0"}
        with ExitStack() as stack:
            processes = [
                stack.enter_context(self._start(command, job | {"RANK": str(rank)}))
                for rank in range(ranks)
            ]
            outputs = [self._finish(process) for process in processes]
        return json.loads(outputs[0])

    def nccl(self, name: str) -> str:
        ranks = self._count_gpus()
        words = f"{self.sizes.ranks} {FORMATS['fp32']} {EXCHANGES[name]}"
        gpu, cpu = (self._train_ranks(ranks, words, kind)["val_loss"] for kind in ("cuda", "cpu"))
        summary = f"val_loss {gpu:.4f} on {ranks} of {ranks} GPUs; {cpu:.4f} on the CPU"
        if abs(gpu - cpu) > VAL_LOSS_TOLERANCE:
            raise FailedError(summary)
        return summary

    def repetition(self) -> str:
        folders = [self.folder / self._train("int8")["dir"] for _ in range(2)]
        first, second = (max(run.glob("step-*/model.safetensors")).read_bytes() for run in folders)
        if first != second:
            raise FailedError("two int8 runs ended with different weights")
        return "two int8 runs ended with the same bytes"

    def matmuls(self, name: str) -> str:
        """The forward rate is cuBLASLt's alone. The backward one includes the quantising."""
        result = self._bench(f"{self.sizes.matmuls} {FORMATS[name]} --steps 5 --profile")
        rates = []
        for direction in ("forward", "backward"):
            kernels = [k for k in result["kernels"] if k["name"].startswith(f"linear_{direction}")]
            for kernel in kernels:
                print(f"{kernel['name']:36} {kernel['ops_per_s'] * 1e-12:8.1f} TOPS")
            operations = sum(kernel["ops_per_s"] * kernel["seconds"] for kernel in kernels)
            seconds = sum(kernel["seconds"] for kernel in kernels)
            rates.append(f"{operations / seconds * 1e-12:.3g} TOPS {direction}")
        return ", ".join(rates)

    def attention(self) -> str:
        script, program = BUNDLE / "bench" / "attention.py", BUNDLE / "bin" / "bench_attention"
        return last_line(self._run(sys.executable, script, program, show=True))

    def step(self, matmul: str) -> str:
        words = f"{self.sizes.step} precision.matmul={matmul} --steps 4"
        roomy = "train.micro_batch=12 train.recompute=false optimizer.moments=fp32"
        try:
            result, how = self._bench(f"{words} {roomy}"), ""
        except SkippedError:
            result, how = self._bench(words), ", recomputing"
        return (
            f"{result['tokens_per_s']:.0f} tokens/s, {result['tparams_per_s']:.3g} TParams/s, "
            f"{result['attention']} attention, {result['memory_bytes'] * 1e-9:.1f} GB{how}"
        )


Check = tuple[str, int, Callable[[], str]]  # its name, the most seconds for it, and itself


def plan(checks: Checks) -> list[Check]:
    """What matters most comes first, since the time can run out."""
    timed = ("int8", "int8 rotated", "fp8", "fp16 sums", "fp16", "bf16")
    return [
        ("selftest", 90, checks.selftest),
        ("ptx twins", 20, checks.ptx),
        ("precision", 60, checks.precision),
        *((f"train {name}", 40, partial(checks.training, name)) for name in FORMATS),
        ("fine-tuning", 60, checks.tuning),
        ("repetition", 30, checks.repetition),
        *((f"nccl {name}", 45, partial(checks.nccl, name)) for name in EXCHANGES),
        *((f"matmuls {name}", 20, partial(checks.matmuls, name)) for name in timed),
        ("1.5B step int8", 70, partial(checks.step, "int8")),
        ("attention", 60, checks.attention),
        ("memcheck", 90, partial(checks.sanitizer, "memcheck", "*")),
        ("racecheck attention", 60, partial(checks.sanitizer, "racecheck", "attention/")),
        ("racecheck norms", 30, partial(checks.sanitizer, "racecheck", "norm_")),
        ("1.5B step fp8", 70, partial(checks.step, "fp8")),
        ("1.5B step bf16", 70, partial(checks.step, "bf16")),
    ]


def attempt(check: Callable[[], str], seconds: float) -> tuple[str, str]:
    """A check's outcome, and what it has to say."""
    if seconds < 1:
        return "FAILED", "no time was left; run it alone with --only"
    try:
        return "ok", check()
    except SkippedError as error:
        return "skipped", str(error)
    except subprocess.TimeoutExpired:
        return "FAILED", f"not done after {seconds:.0f} s"
    except FailedError as error:
        return "FAILED", str(error)
    except Exception as error:  # a faulty device can make any output, and the rest must still run
        return "FAILED", repr(error)


def run_all(checks: Checks, wanted: list[Check]) -> bool:
    end = time.monotonic() + TOTAL_SECONDS * checks.sizes.patience
    rows = []
    for name, most_seconds, check in wanted:
        print(f"\n== {name}", flush=True)
        start = time.monotonic()
        checks.deadline = min(start + most_seconds * checks.sizes.patience, end)
        outcome, words = attempt(check, checks.deadline - start)
        rows.append((name, outcome, time.monotonic() - start, words))
    print(f"\n{'check':20} {'outcome':8} {'seconds':>7}")
    for name, outcome, seconds, words in rows:
        print(f"{name:20} {outcome:8} {seconds:7.1f}  {words}")
    return all(outcome != "FAILED" for _, outcome, _, _ in rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--only", metavar="TEXT", default="", help="the checks with this in a name")
    parser.add_argument("--octet", type=Path, default=BUNDLE / "bin" / "octet", help="the program")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, to try this script")
    options = parser.parse_args()
    if not options.octet.is_file():
        parser.error(f"there is no {options.octet}; scripts/gpu-bundle builds the bundle to run")
    with tempfile.TemporaryDirectory(prefix="octet-gpu-check-") as folder:
        sizes = REHEARSAL if options.rehearse else Sizes()
        checks = Checks(options.octet.resolve(), sizes, Path(folder))
        wanted = [check for check in plan(checks) if options.only in check[0]]
        if not wanted:
            parser.error(f"no check has {options.only} in its name")
        return 0 if run_all(checks, wanted) else 1


if __name__ == "__main__":
    sys.exit(main())
