"""A context spread over ranks, on loopback."""

import os
import subprocess
import sys

import pytest

from support import ROOT


def ranks_that_finish(ranks, scenario):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command += [ROOT / "tests" / "python" / "on_each_rank.py", scenario]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            printed, _ = torchrun.communicate(timeout=180)  # The group's own is 30 minutes.
        finally:
            torchrun.terminate()  # which it passes on to the ranks
    assert torchrun.returncode == 0
    return [rank for rank in range(ranks) if f"rank {rank} is done" in printed]


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_ranks_give_the_result_of_one_process(ranks):
    assert ranks_that_finish(ranks, "match") == list(range(ranks))


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_rank_that_dies_fails_the_others(ranks):
    assert ranks_that_finish(ranks, "die") == list(range(ranks - 1))
