"""A run in MLflow."""

import json
import os
import re
import time
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from mlflow.tracking import MlflowClient

from onward.errors import OnwardError, listed
from onward.metrics.rows import Row
from onward.metrics.services.protocol import LINES, RunFacts

_ID = "onward_id"  # A tag.
_OPTIONS = ("experiment", "tracking_uri", "name", "tags")
_STATUSES = {"finished": "FINISHED", "crashed": "FAILED"}  # A paused run is "KILLED".
_MOST_METRICS, _LONGEST_KEY, _LONGEST_VALUE = 999, 250, 6000  # MLflow's limits, for one call.


def _key(name: str) -> str:
    """MLflow takes few signs in a name, so `recall@5` becomes `recall_5`."""
    return re.sub(r"[^\w./ -]|^[./]|/$|(?<=/)[./]", "_", name)[:_LONGEST_KEY]


class Mlflow:
    def __init__(self, facts: RunFacts, options: dict[str, Any]) -> None:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise OnwardError(f"MLflow has no option `{unknown[0]}`. It has {listed(_OPTIONS)}.")
        self._client = client = MlflowClient(options.get("tracking_uri"))
        name = options.get("experiment") or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        experiment = self._experiment(name)
        found = client.search_runs([experiment], f"tags.{_ID} = '{facts.id}'", max_results=1)
        tags = {**options.get("tags", {}), _ID: facts.id}
        run = (
            found[0]
            if found
            else client.create_run(experiment, None, tags, options.get("name", facts.name))
        )
        self._id, self.lines = run.info.run_id, int(run.data.tags.get(LINES, 0))
        client.update_run(self._id, "RUNNING")
        # MLflow lets no parameter change, so after `--resume` each keeps its first value.
        texts = {_key(k): x if type(x) is str else json.dumps(x) for k, x in facts.config.items()}
        new = [Param(k, x[:_LONGEST_VALUE]) for k, x in texts.items() if k not in run.data.params]
        client.log_batch(self._id, params=new, synchronous=True)

    def _experiment(self, name: str) -> str:
        """The runs of a sweep may all try to make it at once."""
        try:
            found = self._client.get_experiment_by_name(name)
            return str(found.experiment_id if found else self._client.create_experiment(name))
        except Exception:
            if (found := self._client.get_experiment_by_name(name)) is None:
                raise
            return str(found.experiment_id)

    def send(self, rows: list[Row]) -> None:
        metrics, count, now = list[Any](), 0, time.time_ns() // 10**6
        for row, following in zip(rows, [*rows[1:], None], strict=False):
            numbers = ((k, x) for k, x in row.items() if k != "step" and type(x) is not str)
            metrics += (Metric(_key(name), float(x), now, row["step"]) for name, x in numbers)
            count += 1
            if following is None or len(metrics) + len(following) > _MOST_METRICS:
                tag = RunTag(LINES, str(self.lines + count))
                self._client.log_batch(self._id, metrics, tags=[tag], synchronous=True)
                self.lines, metrics, count = self.lines + count, [], 0

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, _STATUSES.get(status, "KILLED"))


connect = Mlflow
