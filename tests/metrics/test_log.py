"""`MetricLog`: its file, its lines on the screen, and its means over ranks."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import MetricLog, OnwardError, dist

from processes import launch


def rows(path="m.jsonl"):
    return [
        json.loads(line, parse_constant=pytest.fail) for line in Path(path).read_text().splitlines()
    ]


def test_every_step_is_in_the_file_and_the_window_on_the_screen(kit, capsys):
    with MetricLog("m.jsonl", every=2) as log:
        log(loss=kit.tensor(1.0), weight=1)
        log({"loss": np.float32(5)}, weight=kit.tensor(3), parts={"a": True}, absent=None)
        log.commit()
        log(loss=9, lr=1e-7, stage="warm")
        log.commit()
        log(loss=math.nan, top=-math.inf, null="\ud800")
        log.commit()
    assert rows() == [
        {"step": 1, "loss": 4, "parts/a": True},
        {"step": 2, "loss": 9, "lr": 1e-7, "stage": "warm"},
        {"step": 3, "loss": "NaN", "top": "-Infinity", "null": "\\ud800"},
    ]
    assert capsys.readouterr().out.startswith(
        "step 2  loss 5  parts/a True  lr 1e-07  stage warm\n"
    )


def test_columns_give_formats_and_each_stray_name_is_reported_once(capsys, caplog):
    log = MetricLog(
        columns={"Loss": ":3.4f", "lr": ":3.2f", "note": ":3.2f", "never": "d"}, every=1
    )
    for _ in range(3):
        log(extra=1, note="text", lr=1e-7, Loss=0.5)
        log.commit()
    assert (
        capsys.readouterr().out.splitlines()[2]
        == "step 3  Loss 0.5000  lr 1e-07  note text  extra 1"
    )
    assert [record.getMessage()[:7] for record in caplog.records] == ["`extra`", "`never`"]


def test_what_cannot_be_logged_is_named(kit):
    log = MetricLog()
    log(loss=kit.tensor(1.0))
    for values, expected in [
        ({"loss": kit.tensor([1.0, 2.0])}, r"`loss` has shape \(2,\)"),
        ({"a": [1]}, "`a` is a list"),
        ({"step": 1}, "another name"),
        ({"a": 1, "weight": -1}, "0 or more"),
    ]:
        with pytest.raises(OnwardError, match=expected):
            log(**values)


def different_names():
    onward.setup_logging("logs")
    rank, meter = dist.rank(), onward.Meter()
    with onward.MetricLog("m.jsonl") as log:
        if rank < 2:
            log(
                {"b": 10 * rank, f"only{rank}": 1} if rank else {"only0": 2, "b": 0},
                weight=1 + 2 * rank,
            )
        log.commit()
    meter.update(rank, n=rank)
    return meter.over_ranks().mean


def test_ranks_are_matched_by_name_and_weighted(framework):
    assert launch(different_names, 3, framework).results() == [5 / 3] * 3
    assert rows() == [{"step": 1, "only0": 2, "b": 7.5, "only1": 1}]
    assert "on this rank  b 10  only1 1" in Path("logs/logs/rank-1.txt").read_text()
    assert "b 7.5" in Path("logs/log.txt").read_text()
