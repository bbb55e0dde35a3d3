"""The real clients of Weights & Biases and MLflow, offline, through a crash and a pause."""

import json
import signal
from pathlib import Path

import pytest

import onward

import toys
from processes import launch


def tracked(services, kill_at=None, **settings):
    import os
    import random
    import time

    config = {"lr": 0.1, "api_key": "sk-0123456789abcdefghijklmn"}
    with onward.start(config, dir="run", checkpoint_every=4, log_every=1, **settings) as run:
        for name, options in services.items():
            run.log.forward_to(name, **options)
        for step in run.steps(steps=12):
            run.log({"recall@5": random.random(), "note": "text " * 1000})
            if step.every(6):
                with run.evaluate("test", onward.Loader(toys.arrays(4)[1], 2)) as evaluation:
                    evaluation.log(score=step.index)
            if step.index + 1 == kill_at:  # So that the services are ahead of the checkpoint.
                time.sleep(1.1)
            if step.index == kill_at:
                toys.wait_for_writer()
                os.kill(os.getpid(), signal.SIGKILL)


def broken_twice(services, **env):
    crashed = launch(tracked, framework="none", services=services, kill_at=7, env=env).wait()
    assert crashed.statuses == [-signal.SIGKILL], crashed.output
    paused = launch(tracked, framework="none", services=services, stop_at=9, env=env).wait()
    assert paused.statuses == [75], paused.output
    launch(tracked, framework="none", services=services, env=env).succeed()
    return onward.open_run("run").metrics


def test_wandb_has_one_run_with_each_row_once_and_no_secret():
    pytest.importorskip("wandb")
    from onward.metrics.services.wandb import records_in

    rows = broken_twice(
        {"wandb": {"project": "toys"}}, WANDB_CONFIG_DIR=Path.cwd(), WANDB_CACHE_DIR=Path.cwd()
    )
    files = sorted(Path("wandb").glob("offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{onward.open_run('run').journal()['id']}.wandb"}
    records = [record for path in files for record in records_in(path)]
    history = [
        {(x.key or x.nested_key[0]): json.loads(x.value_json) for x in each.history.item}
        for each in records
    ]
    assert [
        {k: x for k, x in row.items() if k[0] != "_" and k != "onward/lines"}
        for row in history
        if row
    ] == rows
    run = [each.run for each in records if each.HasField("run")][-1]
    config = {x.key: json.loads(x.value_json) for x in run.config.update}
    assert (run.project, config["lr"]) == ("toys", 0.1)
    assert not any(b"sk-0123" in path.read_bytes() for path in files)


def test_mlflow_has_one_run_with_each_row_once(monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uri = Path("mlruns").absolute().as_uri()
    rows = broken_twice({"mlflow": {"experiment": "toys", "tracking_uri": uri}})
    client = mlflow.MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("toys").experiment_id])
    assert (run.info.status, run.data.params["lr"]) == ("FINISHED", "0.1")
    assert "sk-0123" not in str(run.data.params)
    for name, key in (("recall@5", "recall_5"), ("test/score", "test/score")):
        history = [(x.step, x.value) for x in client.get_metric_history(run.info.run_id, key)]
        assert history == [(row["step"], row[name]) for row in rows if name in row]


def test_a_service_that_fails_gets_its_rows_later_and_disturbs_no_draw(monkeypatch):
    import random

    module = pytest.importorskip("onward.metrics.services.mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    send, received = module.Mlflow.send, []

    def failing_once(self, rows):
        received.append(rows), random.random()
        if len(received) == 1:
            raise ConnectionError
        send(self, rows)

    monkeypatch.setattr(module.Mlflow, "send", failing_once)
    with onward.start(dir="run", framework="none") as run:
        run.log.forward_to("mlflow", tracking_uri=Path("mlruns").absolute().as_uri())
        run.log(before=1)
        for step in run.steps(steps=3):
            run.log(index=step.index)
    assert received[0] == [{"step": 0, "before": 1}]
    assert [row for rows in received[1:] for row in rows] == onward.open_run("run").metrics
    assert "mlflow failed" in Path("run/log.txt").read_text()


def test_an_unknown_service_and_a_log_without_a_run_are_refused():
    with (
        onward.start(dir="run", framework="none") as run,
        pytest.raises(onward.OnwardError, match="`wandb`"),
    ):
        run.log.forward_to("wnadb")
    with pytest.raises(onward.OnwardError, match="In a run"):
        onward.MetricLog().forward_to("wandb")
