"""`Meter`: a weighted mean."""

import math
import tracemalloc
import weakref

from onward import Meter


def test_a_meter_keeps_no_graph_and_is_exact_for_bfloat16(kit):
    meter, weight = Meter(), kit.tensor([1.0], grad=True)
    loss = (weight * 1).sum()
    meter.update(loss)
    gone = weakref.ref(loss)
    del loss
    assert gone() is None
    one = kit.tensor(1.0, "bfloat16")
    tracemalloc.start()
    for _ in range(10_000):
        meter.update((weight * 1).sum())
    for _ in range(1000):
        meter.update(one, n=kit.tensor(3))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (meter.mean, meter.sum, meter.count) == (1, 13_001, 13_001)
    assert held < 20 * 11_000


def test_an_empty_meter_has_no_mean():
    meter = Meter()
    meter.update(math.nan, n=0)
    assert (math.isnan(meter.mean), meter.sum) == (True, 0)
