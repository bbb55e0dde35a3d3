"""`log.sum`: totals over calls, micro-batches and ranks."""

import numpy as np
import pytest

import onward
from onward import dist

from processes import launch


def counting(kit, mesh=False):
    with onward.start(dir=f"run-{dist.world_size()}") as run:
        if mesh:
            run.mesh(dp=-1, tp=2)
        for step in run.steps(
            onward.Loader(np.arange(10), 5, micro_batch_size=2, shuffle=False), steps=2
        ):
            for x in step:
                run.log(mean=x.sum().item() / len(x))
                run.log.sum({"rows": {"all": len(x)}}, total=x.sum(), tenths=x.sum().item() / 10)
    dist.barrier()
    return onward.open_run(run.dir).metrics


EXPECTED = [
    {"step": 1, "mean": 2.0, "rows/all": 5, "total": 10, "tenths": 0.1 + 0.5 + 0.4},
    {"step": 2, "mean": 7.0, "rows/all": 5, "total": 35, "tenths": 1.1 + 1.5 + 0.9},
]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sum_has_the_same_bits_on_any_number_of_ranks(framework, ranks):
    assert launch(counting, ranks, framework).results()[0] == EXPECTED


def test_peers_on_a_mesh_count_once():
    assert launch(counting, 4, mesh=True).results()[0] == EXPECTED


def test_text_is_refused_and_so_is_a_name_that_is_also_averaged():
    log = onward.MetricLog()
    with pytest.raises(onward.OnwardError, match="`note` is text"):
        log.sum(note="a")
    log(tokens=1), log.sum(tokens=2)
    with pytest.raises(onward.OnwardError, match="`tokens` was given to both"):
        log.flush()
