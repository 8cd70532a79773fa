"""The benchmarks' harness: its timing loop, its files of results, and the tables made from them."""

import json

import pytest

from support import ROOT


@pytest.fixture(autouse=True)
def _on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def test_the_docs_tables_are_those_of_the_saved_results():
    import results

    page = "".join(path.read_text() for path in results.PAGES)
    assert results.with_tables(page) == page, "run python benchmarks/results.py"
    for path in results.FOLDER.glob("*.json"):
        assert all(f"<!-- table: {name} -->" in page for name in json.loads(path.read_text()))


def test_a_run_replaces_only_its_own_tables_in_its_own_column(tmp_path):
    import results

    def save(cpu, measured, **tables):
        facts = {"cpu": cpu, "isa": "avx2", "measured": measured}
        results.replace_tables(tmp_path / results.path_for(cpu).name, facts, tables)

    save("Zen 3", "then", a={"old": 1}, b={"kept": 1234.5})
    save("A | B/2", "then", a={"y": 25.4})
    save("Zen 3", "now", a={"x": 0.126, "y": 5.04})
    page = "<!-- table: a -->\nstale\n<!-- end -->\nText.\n<!-- table: b -->\n<!-- end -->"
    assert results.with_tables(page, tmp_path).splitlines() == [
        "<!-- table: a -->",
        "|  | Zen 3, `avx2` | A &#124; B/2, `avx2` |",
        "| --- | ---: | ---: |",
        "| x | 0.13 |  |",
        "| y | 5.0 | 25 |",
        "| Measured | now | then |",
        "<!-- end -->",
        "Text.",
        "<!-- table: b -->",
        "|  | Zen 3, `avx2` |",
        "| --- | ---: |",
        "| kept | 1,234 |",
        "| Measured | then |",
        "<!-- end -->",
    ]


def test_figures_with_a_row_and_a_column_make_a_grid(tmp_path):
    import results

    facts = {"cpu": "Zen 3", "isa": "avx2", "measured": "now"}
    results.replace_tables(tmp_path / "a.json", facts, {"a": {"r / x": 1, "r / y": 2, "s / y": 3}})
    assert results.with_tables("<!-- table: a -->\n<!-- end -->", tmp_path).splitlines()[1:-1] == [
        "| Zen 3, `avx2`, now | x | y |",
        "| --- | ---: | ---: |",
        "| r | 1.00 | 2.00 |",
        "| s |  | 3.00 |",
    ]


def test_contestants_take_turns_and_a_drifting_clock_cancels():
    from turns import take_turns

    order = []

    def timer(name, seconds):
        def one_turn(calls):
            order.append((name, calls))
            return seconds * 2 ** ((len(order) - 1) // 2)  # twice as slow in each round

        return one_turn

    turns = take_turns({"slow": timer("slow", 3), "fast": timer("fast", 1)}, 3, turn_seconds=0)
    assert order == [("slow", 1), ("fast", 1)] * 3
    assert turns.ratio("slow", "fast") == 3
    assert turns.keep_fastest(["slow", "fast"], "best") == "fast"
    assert turns.median("best") == 2
