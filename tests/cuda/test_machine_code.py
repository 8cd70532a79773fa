"""What nvcc has made of the installed library's kernels, read with cuobjdump."""

import re
import subprocess
from functools import cache

import pytest

import latentops as lo

WIDE = {"LDG.E.128", "STG.E.128"}
STAGED = {"LDGSTS.E.BYPASS.128", "LDSM.16.M88.4", "LDSM.16.MT88.4", "LDS.128"}
FP16, BF16 = "HMMA.16816.F32", "HMMA.16816.F32.BF16"

# Patterns of mangled names. Every kernel must match one.
MEANT = {
    "write_rows": WIDE | {"STG.E.64", "SHFL.BFLY", "CCTL.E.PF2"},
    "copy_parts": WIDE | {"LDG.E.64"},
    "normalise_rows": WIDE | {"CCTL.E.PF2"},
    "rotate_rows": WIDE,
    "norm_of_rows": WIDE,
    "sum_channels": {"LDG.E.128"},
    "fold_groups": {"SHFL.BFLY"},
    "norm_of_groups": WIDE,
    "norm_gradient_of_sets": set(),
    "sum_strips": set(),
    "fold_strips": set(),
    "turn_back": set(),
    "sum_for_angles": set(),
    "map_octets": WIDE,
    "map_each_value": set(),
    "map_each_element": set(),
    "merge_rows": WIDE,
    "find_query_ends": set(),
    "attend_by_mmaI6__half": WIDE | STAGED | {FP16},
    "attend_by_mmaI13__nv_bfloat16": WIDE | STAGED | {BF16},
    "attend_in_fp32": WIDE | {"LDS.128", "STS.128"},
    "fold_splits": WIDE,
    "score_by_mmaI6__half": {"LDG.E.128", "LDS.128", FP16},
    "score_by_mmaI13__nv_bfloat16": {"LDG.E.128", "LDS.128", BF16},
    "score_in_fp32": {"LDG.E.128", "LDS.128"},
    "select_best": {"ATOMS.POPC.INC.32"},
}
each_chip = pytest.mark.parametrize("chip", ["sm_80", "sm_90"])


def dump(*options):
    library = lo.cmake_dir().parents[1] / "liblatentops.so.0"
    return subprocess.run(
        ["cuobjdump", *options, library], capture_output=True, text=True, check=True
    ).stdout


@cache
def instructions(chip):
    """Map each of our kernels to the instructions in it."""
    functions = re.findall(
        r"Function : (\S*latentops\S*)(.*?)\.{10}", dump("-sass", "-arch", chip), re.S
    )
    opcode = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)")
    return {name: set(opcode.findall(code)) for name, code in functions}


@each_chip
@pytest.mark.parametrize("pattern", MEANT)
def test_a_kernel_has_the_instructions_that_were_meant(chip, pattern):
    found = [used for name, used in instructions(chip).items() if pattern in name]
    assert found
    for used in found:
        assert MEANT[pattern] - used == set()


@each_chip
def test_every_kernel_is_listed_and_none_uses_local_memory(chip):
    for name, used in instructions(chip).items():
        assert any(pattern in name for pattern in MEANT)
        assert not [each for each in used if each.startswith(("LDL", "STL"))], name


def test_later_chips_get_ptx():
    assert set(re.findall(r"sm_\d+", dump("-lptx"))) == {"sm_90"}
    assert dump("-ptx").count(".entry _ZN9latentops") == len(instructions("sm_90"))
