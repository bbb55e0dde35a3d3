"""Deals random faults to real runs, and checks that each ends as the unbroken run does.

    python tests/support/chaos.py --faults 200 --seed 0

The faults and their order follow the seed. The instants are random within the run, and where
exactly they land depends on the machine.
"""

import argparse
import collections
import contextlib
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import toys
from processes import Job, launch, wait_for

FAULTS = ["SIGKILL", "SIGTERM", "changed byte", "cut file", "full disk"]
FAULTS_IN_A_RUN = 5
EPOCHS = 12


def victim(kit, room_until=None, **options):
    def fill_disk(run, step, model):
        if room_until is not None and step.index >= room_until:
            # The kernel refuses to let any file grow past this size, which no checkpoint fits in.
            import resource

            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))

    return toys.train(kit, at_step=fill_disk, checkpoint_every=2, log_every=3, **options)[0]


def checkpoints():
    return sorted(Path("run").glob("checkpoints/step-*"))


def deal(fault, rng, start):
    """Gives whether the fault landed. The job is over afterwards."""
    if fault == "full disk":
        latest = int(checkpoints()[-1].name[5:]) if checkpoints() else 0
        job = start(room_until=latest + rng.randint(0, 4), quiet=True).wait()
        return set(job.statuses) != {0}, job
    job = start()
    early = fault in ("SIGKILL", "SIGTERM") and rng.random() < 0.25
    if not early:
        wait_for(lambda: job.output.count("took step") >= 1 or None not in job.statuses)
    if fault in ("changed byte", "cut file"):  # There must be a whole one to go back to.
        wait_for(lambda: job.output.count("took step") >= 6 or None not in job.statuses)
    time.sleep(rng.uniform(0, 0.15))
    running = set(job.statuses) == {None}
    rank = rng.choice([None, rng.randrange(len(job.pids))])
    job.send(signal.SIGTERM if fault == "SIGTERM" else signal.SIGKILL, None if early else rank)
    job.wait()
    if fault in ("SIGKILL", "SIGTERM"):
        return running, job
    if len(checkpoints()) < 2:
        return False, job
    path = rng.choice(sorted(checkpoints()[-1].iterdir()))
    content = bytearray(path.read_bytes())
    at = rng.randrange(len(content))
    content[at] ^= rng.randint(1, 255)
    path.write_bytes(content if fault == "changed byte" else content[:at])
    return True, job


def chaos(faults, seed):
    """Gives how many faults of each kind were dealt, and the number of runs."""
    rng, dealt, runs = random.Random(seed), collections.Counter(), 0
    unbroken = {
        n: launch(victim, n, dir=f"unbroken{n}", epochs=EPOCHS).results()[0] for n in (1, 3)
    }
    while dealt.total() < faults:
        ranks, runs = (1, 3)[runs % 2], runs + 1
        jobs, history = [], []

        def start(ranks=ranks, quiet=False, **options):
            pause = 0 if quiet else 0.02
            return launch(
                victim, ranks, epochs=EPOCHS, pause=pause, workers=rng.choice([0, 2]), **options
            )

        shutil.rmtree("run", ignore_errors=True)
        for fault in rng.sample(FAULTS, min(FAULTS_IN_A_RUN, faults - dealt.total())):
            landed, job = deal(fault, rng, start)
            dealt[fault] += landed
            jobs.append(job), history.append(fault)
        jobs.append(start(quiet=True))
        assert jobs[-1].results()[0] == unbroken[ranks], (
            f"run {runs} on {ranks} ranks, after {history}"
        )
        for job in jobs:
            wait_for(lambda job=job: not job.survivors(), f"all processes to end after {history}")
        Job.end_all()
    return dealt, runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        try:
            dealt, runs = chaos(**vars(parser.parse_args()))
        finally:
            Job.end_all()
    print(f"{dealt.total()} faults in {runs} runs: {dict(dealt)}")
    print("Every run ended with the unbroken run's bits and metrics, and left no process behind.")
