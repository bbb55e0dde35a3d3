"""Timing contenders in turn, and printing one row of a Markdown table."""

import contextlib
import gc
import os
import re
import statistics
import threading
import time
from pathlib import Path
from typing import NamedTuple

HEADER = "| Work | onward | Peers | Floor | Ratio | Extra memory |\n|---|---|---|---|---|---|"
_NOWHERE = open(os.devnull, "w")  # noqa: SIM115


class Timed(NamedTuple):
    """For a contender that times a part of itself."""

    seconds: float
    result: object = None


@contextlib.contextmanager
def quiet():
    """The console's speed is not what is measured."""
    with contextlib.redirect_stdout(_NOWHERE), contextlib.redirect_stderr(_NOWHERE):
        yield


def memory():
    """Bytes of the process's own. Mapped files are the kernel's cache, and do not count."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _once(contender):
    gc.collect()
    began = time.perf_counter()
    with quiet():
        result = contender()
    return result if isinstance(result, Timed) else Timed(time.perf_counter() - began, result)


def _warm_up(contender):
    """Gives the result, and how far memory rose. It is not timed, as watching takes time."""
    seen, done = [memory()], threading.Event()

    def watch():
        while not done.wait(0.005):
            seen.append(memory())

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    result = _once(contender).result
    done.set(), watcher.join()
    return result, max(*seen, memory()) - seen[0]


def _shown(times, per):
    median = statistics.median(times) / per
    scale, unit = next(
        pair for pair in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (0, "ns")) if median >= pair[0]
    )
    low, _, high = statistics.quantiles(times, n=4, method="inclusive")
    return f"{median / (scale or 1e-9):.3g} {unit} ±{(high - low) / 2 / per / median:.0%}"


def compare(
    title, ours, peers=None, floor=None, *, same=None, per=1, turns=7, above=False, show=True
):
    """Time each contender `turns` times, alternating, after one turn whose results must agree.

    `same(a, b)` compares two results, by default with `==`. Times are divided by `per`.
    """
    peers = peers or {}
    contenders = {"onward": ours, **peers, **({"floor": floor} if floor else {})}
    warm = {name: _warm_up(contender) for name, contender in contenders.items()}
    for name, (result, _) in warm.items():
        agree = same(warm["onward"][0], result) if same else warm["onward"][0] == result
        assert agree, f"{title}: {name} computed something else"
    extra, times = warm["onward"][1], {name: [] for name in contenders}
    del warm, result
    for _ in range(turns):
        for name, contender in contenders.items():
            times[name].append(_once(contender).seconds)

    medians = {name: statistics.median(each) for name, each in times.items()}

    def ratio(one, other):
        """Within each turn, so that a drift in the machine's speed cancels."""
        return statistics.median(a / b for a, b in zip(times[one], times[other], strict=True))

    speedups = {name: float(f"{ratio(name, 'onward'):.3g}") for name in peers}
    ratios = [f"{speedup:,g}x {name}" for name, speedup in speedups.items()]
    if floor:
        ratios.append(f"{ratio('onward', 'floor'):.2f} of the floor")
    if above:
        name = next(iter(peers))
        ours_above, theirs_above = (medians[each] - medians["floor"] for each in ("onward", name))
        ratios.append(f"time above it {theirs_above / ours_above:.2g}x less than {name}'s")
    cells = [
        title,
        _shown(times["onward"], per),
        "; ".join(f"{n} {_shown(times[n], per)}" for n in peers),
    ]
    cells += [
        _shown(times["floor"], per) if floor else "",
        "; ".join(ratios),
        f"{extra / 2**20:.0f} MiB" if extra >= 2**19 else "",
    ]
    if show:
        print(f"| {' | '.join(cells)} |", flush=True)


@contextlib.contextmanager
def quiet_run(**settings):
    """An open run, beside which rows can still be printed."""
    import onward

    with quiet():
        run = onward.start(**{"dir": "run", "fresh": True, **settings})
    try:
        yield run
    finally:
        with quiet():
            run.close()


@contextlib.contextmanager
def steps_by_hand(tracked, loader=None, **settings):
    """A run and its steps, to be taken with `next`. The loop is ended when the block ends."""
    with quiet_run(**settings) as run:
        run.track(**tracked)
        yield run, (steps := run.steps(loader, steps=10**7))
        run.stop()
        with quiet():
            next(steps, None)
