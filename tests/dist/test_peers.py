"""Ranks that are late, dead or frozen, when no collective fails to say so. NCCL's only hang."""

import concurrent.futures
import os
import signal
import socket
import time
from pathlib import Path

import pytest

import onward
from onward import dist
from onward.backends import handshake

from processes import PATIENCE, launch, wait_for


def hanging():
    from onward.dist import watchdog

    watchdog._GRACE_SECONDS = 0.2
    with onward.start(dir="run", checkpoint_every=1) as run:
        for step in run.steps(steps=4):
            if step.index == 2:
                if not os.fork():  # A worker that outlives its rank.
                    time.sleep(600)
                os.write(1, b"hanging\n")
                while not Path("go").exists():
                    time.sleep(0.01)


def all_hanging(ranks, framework):
    job = launch(hanging, ranks, framework)
    wait_for(lambda: job.output.count("hanging\n") == ranks)
    return job


@pytest.mark.parametrize(("framework", "ranks", "dead"), [("torch", 4, 3), ("paddle", 3, 0)])
def test_a_rank_that_dies_ends_the_others_although_they_hang(framework, ranks, dead):
    job = all_hanging(ranks, framework)
    try:
        os.kill(job.pids[dead], signal.SIGKILL)
        assert job.wait().statuses == [-9 if rank == dead else 1 for rank in range(ranks)]
    finally:
        job.send(signal.SIGKILL)
    assert f"Rank {dead} on {socket.gethostname()} has died" in job.output
    if dead:
        assert onward.open_run("run").status == "crashed"


def test_a_frozen_rank_is_not_taken_for_dead():
    job = all_hanging(2, "torch")
    try:
        job.send(signal.SIGSTOP, 1)
        time.sleep(1)
        job.send(signal.SIGCONT, 1)
        Path("go").touch()
        job.succeed()
    finally:
        job.send(signal.SIGKILL)


def preparing_data(port, fails):
    """Rank 1 waits as NCCL does at its first collective, in a store with a short default."""
    import datetime

    import torch

    from onward.dist import watchdog

    watchdog._GRACE_SECONDS = 0.2
    init = torch.distributed.FileStore.__init__

    def impatient(store, *arguments):
        init(store, *arguments)
        store.set_timeout(datetime.timedelta(seconds=0.5))

    torch.distributed.FileStore.__init__ = impatient
    if port:  # The test's store, which listens on loopback only, stands in for torchrun's.
        del os.environ["_ONWARD_STORE"]
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_PORT=str(port))
    with onward.start(dir="run"):
        store = torch.distributed.distributed_c10d._get_default_store()
        assert store.timeout >= datetime.timedelta(days=1)
        if dist.rank() == 1:
            return store.get("id")
        time.sleep(1)
        if fails:
            raise KeyError("no data")
        return store.set("id", "from rank 0")


def test_the_store_waits_for_a_late_rank_as_long_as_the_group_does():
    job = launch(preparing_data, 2, port=None, fails=False)
    assert job.results() == [None, b"from rank 0"]


def test_a_rank_that_waits_on_the_store_still_hears_of_a_failure():
    import torch

    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=server.detach()
    )
    job = launch(preparing_data, 2, port=store.port, fails=True).wait()
    assert job.statuses == [1, 1], job.output
    assert "Leaving: rank 0: KeyError: 'no data'" in Path("run/logs/rank-1.txt").read_text()


class MemoryStore(dict):
    put = dict.__setitem__


def test_a_prefix_is_new_whatever_earlier_attempts_left_in_the_store():
    store, seen = MemoryStore(), set()

    def meet(rank, delay):
        time.sleep(delay)
        return handshake.fresh_prefix(store, rank, 3, PATIENCE)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for delays in [(0, 0, 0), (0.05, 0, 0), (0, 0.05, 0)]:
            [prefix] = set(pool.map(meet, range(3), delays))
            assert prefix not in seen
            seen.add(prefix)


def test_a_rank_that_answered_and_died_is_replaced_in_the_handshake():
    store = MemoryStore()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        first = pool.submit(handshake.fresh_prefix, store, 0, 3, PATIENCE)
        wait_for(lambda: store)
        with pytest.raises(TimeoutError):
            handshake.fresh_prefix(store, 1, 3, 0.05)
        last = pool.submit(handshake.fresh_prefix, store, 2, 3, PATIENCE)
        time.sleep(0.2)
        assert handshake.fresh_prefix(store, 1, 3, 10) == first.result() == last.result()


def with_own_group_and_old_keys():
    import importlib

    import torch

    from onward.dist import shared_store

    store = torch.distributed.FileStore(os.environ["_ONWARD_STORE"], 2)
    torch.distributed.init_process_group("gloo", store=store, rank=dist.rank(), world_size=2)
    shared_store.SharedStore().put("failure", '["the last attempt failed", 1]')
    importlib.reload(shared_store)  # As new as in a restarted process.
    dist.barrier()
    return shared_store.SharedStore().get("failure")


def test_a_group_that_the_script_made_shows_no_failure_of_an_earlier_attempt():
    assert launch(with_own_group_and_old_keys, 2).results() == [None, None]
