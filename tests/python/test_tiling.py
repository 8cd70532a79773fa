import itertools
import sys
import time

import numpy as np
import pytest

import latentops as lo
from latentops import _tiling
from latentops.cli import main
from support import run, run_python

Q = np.random.default_rng(0).standard_normal((1, 300, 2, 8), np.float32)


@pytest.fixture
def tuning(tmp_path, monkeypatch):
    path = tmp_path / "folder" / "tuning.txt"
    monkeypatch.setenv("LATENTOPS_TUNING", str(path))
    yield path
    monkeypatch.undo()
    _tiling.load_tuning()


def tune_to(size, op="sigmoid", **options):
    """Tune with a clock on which only that size of the first tile is fast."""
    now = 0

    def workload():
        nonlocal now
        now += 1 if next(iter(lo.tiling(op).values())).size == size else 4

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: now)
        return lo.tune(op, workload, **options)


def test_processes_that_save_together_keep_every_result(tuning):
    ops = ["sigmoid", "silu", "gelu", "gelu_backward"]
    printed = run_python(
        f"""
        import multiprocessing, latentops as lo
        from latentops import _native
        forking = multiprocessing.get_context("fork")
        together = forking.Barrier(4)
        def save(op):
            together.wait()
            _native.save_tuning(op)
        for _ in range(5):
            lo.tuning_path().unlink(missing_ok=True)
            children = [forking.Process(target=save, args=[op]) for op in {ops}]
            [child.start() for child in children], [child.join() for child in children]
            print(lo.tuning_path().read_text().count(".grain"))
        """,
        LATENTOPS_TUNING=str(tuning),
    )
    assert printed.split() == ["4"] * 5
    assert list(tuning.parent.iterdir()) == [tuning]


def test_a_size_is_shown_set_used_and_unset():
    standard = lo.attention(Q, Q, Q)
    assert lo.tiling("attention")["keys"] == (96, "standard", 96, [48, 96, 144, 192], True)
    lo.set_tiling("attention", keys=48)
    with lo.profile() as profile:
        changed = lo.attention(Q, Q, Q)
    lo.set_tiling("attention", keys=None)
    assert "keys=48" in profile.calls[0].kernel
    assert 0 < abs(changed - standard).max() < 1e-5
    assert np.array_equal(lo.attention(Q, Q, Q), standard)


@pytest.mark.parametrize(
    ("sizes", "error"),
    [({"queries": 7}, ValueError), ({"queries": 256.0}, TypeError), ({"rows": 1}, ValueError)],
)
def test_a_bad_size_changes_none(sizes, error):
    with pytest.raises(error, match=r"^\[attention\] (queries|tile): expected"):
        lo.set_tiling("attention", keys=48, **sizes)
    assert lo.tiling("attention")["keys"].source == "standard"


def test_tiles_that_claim_to_keep_the_bits_do():
    x = np.random.default_rng(0).standard_normal(300_001, np.float32)
    keys, paged = Q.reshape(2, 300, 8), (np.array([[1, 0]]), np.array([555]))
    calls = {
        "sigmoid": lambda: lo.sigmoid(x),
        "lightning_indexer": lambda: lo.lightning_indexer(Q[:, 0], Q[:, 1, :, 0], keys, *paged),
    }
    for op, call in calls.items():
        ((name, tile),), standard = lo.tiling(op).items(), call()
        assert not tile.changes_bits
        for size in [*tile.candidates, None]:
            lo.set_tiling(op, **{name: size})
            assert np.array_equal(call(), standard)


def test_later_runs_use_the_best_and_other_operators_keep_theirs(tuning):
    assert tune_to(4096) == 4
    tune_to(144, "attention")
    source = """
        import latentops as lo
        print(*lo.tiling("sigmoid")["grain"][:2], lo.tiling("attention")["keys"].size)
    """
    assert run_python(source, LATENTOPS_TUNING=str(tuning)) == "4096 tuned 144\n"


def test_a_workload_that_fails_leaves_the_sizes_and_the_file(tuning):
    turns = itertools.count()
    with pytest.raises(ZeroDivisionError):
        lo.tune("sigmoid", lambda: (time.sleep(0.005), 1 / (4 - next(turns))))
    assert lo.tiling("sigmoid")["grain"].source == "standard"
    assert not tuning.exists()


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (b"tuning 1", b"tuning 2", "first line"),
        (b"machine ", b"machine Other ", "its machine"),
        (b" 4096", b" 4096.5", "a line"),
        (b" 4096", b" 99999999999999999999", "a line"),
        (b"4096\n", b"4096\nsigmoid.grain 16384\n", "one line"),
        (b"latentops", b"\xff\x00", "first line"),
        (b"4096\n", b"4096" + b" " * 2**20, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_foreign_file_is_ignored_with_a_warning(tuning, old, new, reason):
    tune_to(4096)
    tuning.write_bytes(damaged := tuning.read_bytes().replace(old, new))
    with pytest.warns(UserWarning, match=f"tuning.txt.* is ignored; .*{reason}"):
        _tiling.load_tuning()
    assert lo.tiling("sigmoid")["grain"].source == "standard"
    tune_to(65536)
    assert lo.tiling("sigmoid")["grain"][:2] == (65536, "tuned")
    assert tuning.with_name("tuning.txt.ignored").read_bytes() == damaged


@pytest.mark.parametrize("line", ["sigmoid.grain 409", "sigmoid.grian 4096"])
def test_a_line_that_names_no_candidate_costs_only_itself(tuning, line):
    tune_to(144, "attention")
    tuning.write_text(tuning.read_text() + line)
    with pytest.warns(UserWarning, match=f'are ignored: "{line}"'):
        _tiling.load_tuning()
    assert lo.tiling("sigmoid")["grain"].source == "standard"
    tune_to(65536)
    assert lo.tiling("attention")["keys"].size == 144
    assert line not in tuning.read_text()


@pytest.mark.filterwarnings("error")
def test_version_1_opens_as_an_editor_may_save_it(tuning):
    tune_to(4096)
    machine = tuning.read_text().splitlines()[1]
    lines = [
        "\ufefflatentops tuning 1",
        "",
        machine,
        "# mine",
        "absent.tile 3",
        " attention.keys\t48  # why",
    ]
    tuning.write_bytes("\r\n".join(lines).encode())
    _tiling.load_tuning()
    assert lo.tiling("attention")["keys"][:2] == (48, "tuned")


def test_the_command_tunes_and_shows(tuning, capsys):
    assert main(["tune", "rope"]) == 2
    assert main(["tune", "sparse_mla_attention", "lightning_indexer", "sigmoid_backward"]) == 0
    assert "lightning_indexer.keys" in tuning.read_text()
    command = (sys.executable, "-m", "latentops", "tune", "--show", "lightning_indexer")
    assert "tuned" in run(*command, LATENTOPS_TUNING=str(tuning))
    tuning.write_text("")
    assert "is ignored" in run(*command, LATENTOPS_TUNING=str(tuning))
