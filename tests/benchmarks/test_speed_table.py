"""The logic of the speed benchmark. No test asserts a duration."""

import csv
import sys

import pytest

from benchmarks.speed import usage
from benchmarks.speed.operations import count_forward_flops
from benchmarks.speed.session import cache_outcome
from benchmarks.speed.table import Measurement, Row, Target, measure_row, write_table


@pytest.mark.parametrize(
    ("ratio", "utilization", "expected"),
    [(5, 0.3, True), (3, 0.8, True), (3, 0.7, False), (4.5, 0.85, False), (None, 0.9, True), (None, 0.7, None)],
)
def test_utilization_meets_target_only_if_ratio_is_unreachable(ratio, utilization, expected):
    assert Target(ratio=5, utilization=0.8).is_met(1, ratio, utilization) is expected


def test_min_and_max_value_targets():
    assert [Target(max_value=0.5).is_met(value, None, None) for value in (0.4, 0.6)] == [True, False]
    assert [Target(min_value=300).is_met(value, None, None) for value in (299, 300)] == [False, True]
    assert Target().is_met(1, 1, 1) is None


def test_failure_is_cached_and_other_rows_are_measured(tmp_path):
    calls = []

    @cache_outcome
    def raise_error():
        calls.append(1)
        return usage.run_command(sys.executable, "-S", "-c", "raise SystemExit('first line\\nlast | line')")

    rows = [
        Row("measurement fails", "tiles/s", raise_error),
        Row("baseline fails", "tiles/s", lambda: Measurement(8), Target(ratio=2), "original", raise_error),
        Row(
            "works",
            "tiles/s",
            lambda: Measurement(8, 900, flops=30),
            Target(ratio=5),
            "original",
            lambda: Measurement(2),
        ),
    ]
    write_table([measure_row(row, peak_flops=120) for row in rows], "Caption", tmp_path)
    table = csv.DictReader((tmp_path / "speed.csv").read_text().splitlines())
    columns = ("ours", "ratio", "met", "peak MB", "utilization", "error")
    assert [[row[name] for name in columns] for row in table] == [
        ["", "", "FAILED", "", "", "last | line"],
        ["8", "", "FAILED", "", "", "last | line"],
        ["8", "4", "NO", "900", "25%", ""],
    ]
    assert "| last \\| line |" in (tmp_path / "speed.md").read_text()
    assert len(calls) == 1


def test_peak_memory_excludes_parent_process():
    parent_allocation = b"x" * 200_000_000
    resource_usage = usage.run_command(sys.executable, "-S", "-c", "print('noise'); print(len(b'x' * 50_000_000))")
    assert resource_usage.last_line == "50000000"
    assert 50 < resource_usage.megabytes < len(parent_allocation) / 2e6


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        ("convgru", {"filters": 8}, 804_059_136),
        ("transformer", {"width": 128, "heads": 3, "layers": 3}, 89_791_392),
        ("lstm", {"width": 32, "layers": 4}, 11_943_424),
        ("tempcnn", {"width": 64, "kernel_size": 5}, 8_619_264),
        ("msresnet", {"width": 32}, 19_522_304),
        ("duplo", {"width": 1024}, 617_107_840),
    ],
)
def test_flop_count_matches_pytorch(model, settings, expected):
    """The expected counts are from `FlopCounterMode`, for the original parcel models and for the plain ConvGRU."""
    case = {"model": model, "settings": settings, "pixels": 24, "dates": 70, "bands": 13, "classes": 17}
    assert count_forward_flops(case) == expected
