"""The conversions of code/num, against ml_dtypes and NumPy."""

import ctypes
import subprocess

import ml_dtypes
import numpy as np
import pytest

TYPES = {
    "BF16": ml_dtypes.bfloat16,
    "FP16": np.float16,
    "E4M3": ml_dtypes.float8_e4m3fn,
    "E5M2": ml_dtypes.float8_e5m2,
}

CONVERTERS = """
#include "num/format.h"
void decode(const uint32_t *codes, float *values, long count) {
    for (long i = 0; i < count; i++) values[i] = format_decode(FORMAT, codes[i]);
}
void encode(const float *values, uint32_t *codes, long count) {
    for (long i = 0; i < count; i++) codes[i] = format_from_float(FORMAT, values[i]);
}
"""


def convert(function, source, result_type):
    result = np.empty(source.shape, result_type)
    function(source.ctypes, result.ctypes, ctypes.c_long(source.size))
    return result


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", TYPES)
def test_conversions_agree(root, tmp_path, name):
    library = tmp_path / "converters.so"
    compiler = ["cc", "-O3", "-shared", "-fPIC", f"-I{root}/code", f"-DFORMAT=FORMAT_{name}"]
    subprocess.run([*compiler, "-xc", "-", "-o", library], input=CONVERTERS, text=True, check=True)
    ours = ctypes.CDLL(str(library))
    theirs = np.dtype(TYPES[name])
    bits = np.dtype(f"u{theirs.itemsize}")

    codes = np.arange(256**theirs.itemsize, dtype=np.uint32)
    expected = codes.astype(bits).view(theirs).astype(np.float32)
    np.testing.assert_array_equal(convert(ours.decode, codes, np.float32), expected)

    # Every float whose low 12 bits are zero, which includes all ties, and both its neighbours.
    coarse = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([coarse - 1, coarse, coarse + 1]).view(np.float32)
    values = values[np.isfinite(values)]
    largest = np.float32(ml_dtypes.finfo(theirs).max)  # we saturate, and they overflow
    expected = np.clip(values, -largest, largest).astype(theirs).view(bits)
    np.testing.assert_array_equal(convert(ours.encode, values, np.uint32), expected)
