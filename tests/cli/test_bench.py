"""`octet bench` counts its work rightly. How fast the work goes is no test's business."""

import pytest

TINY = ["model.dims=e128h1d1w8", "train.batch=4", "train.length=16", "run.threads=1"]


def work(row, rate):
    return row[rate] * row["seconds"]


def test_a_profile_gives_each_operation_a_rate_or_a_bandwidth(octet):
    result = octet.json("bench", *TINY, "precision.matmul=fp32", "--steps", 1, "--profile")
    rows = {row["name"]: row for row in result["kernels"]}
    rows.pop("clip")  # it reads one value for each matrix
    assert all((row["ops_per_s"] is None) != (row["bytes_per_s"] is None) for row in rows.values())
    # The gradient is read; the weight and its moment are read and written.
    assert work(rows["update"], "bytes_per_s") == pytest.approx(5 * 4 * result["parameters"])


def test_a_matmul_can_be_timed_alone(octet):
    result = octet.json("bench", "--matmul", "7x64x33", "precision.matmul=fp8", "run.threads=1")
    assert result["matmul"] == "fp8"
    forward, backward = result["kernels"]
    assert work(forward, "ops_per_s") == pytest.approx(2 * 7 * 64 * 33)
    assert work(backward, "ops_per_s") == pytest.approx(4 * 7 * 64 * 33)


def test_attention_can_be_timed_alone(octet):
    forward, backward = octet.json("bench", "--attention", "2x9x3x64", "run.threads=1")["kernels"]
    pairs = 2 * 3 * (9 * 10 // 2)
    assert work(forward, "ops_per_s") == pytest.approx(4 * pairs * 64)
    assert work(backward, "ops_per_s") == pytest.approx(8 * pairs * 64)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--matmul", "8x32"], "TOKENSxINxOUT"),
        (["--matmul", "8x32x0"], "from 1 to"),
        (["--matmul", "8x40x8"], "multiple of 32, such as 64"),
        (["--matmul", "1Mx1Mx1M"], "needs"),
        (["--attention", "1x8x1x32"], "64 or 128"),
        (["--attention", "1048576x1048576x1048576x64"], "over the limit"),
        (["--attention", "1x8x1x64", "--matmul", "8x32x8"], "one of them"),
    ],
)
def test_impossible_sizes_are_refused(octet, arguments, cause):
    assert cause in octet.refuses("bench", *arguments)
