"""Pausing a run and resuming it, in this process or on several ranks."""

import pytest

from processes import launch

STAGES = [(4, 2), (2, 5), (3, None)]  # For `moved`: four ranks, then two, then three.


def resumed(script, stop_at):
    """What `script` returns after it has paused at step `stop_at` and been run again."""
    with pytest.raises(SystemExit):
        script(dir="run", stop_at=stop_at)
    return script(dir="run")


def moved(function, stages, framework="torch", **options):
    """Rank 0's result after the last stage. A stage is a number of ranks and a step to stop at."""
    for ranks, stop_at in stages[:-1]:
        job = launch(function, ranks, framework, stop_at=stop_at, **options).wait()
        assert job.statuses == [75] * ranks, job.output
    return launch(function, stages[-1][0], framework, **options).results()[0]
