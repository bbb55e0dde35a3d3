"""Deals random faults to real runs, and checks that each ends as the unbroken run does.

    python tests/support/chaos.py --faults 200 --seed 0

Three machines, each a folder, take turns at a run and share a mirror on an S3 server. The faults
and their order follow the seed. The instants are random within the run, and where exactly they land
depends on the machine.
"""

import argparse
import collections
import contextlib
import os
import pickle
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import numpy as np

import onward
from onward.checkpoints.checkpoint import Checkpoint

import s3
import toys
from processes import Job, command, launch, wait_for

FAULTS = ["SIGKILL", "SIGTERM", "changed byte", "cut file", "full disk"]
FAULTS += ["mirror outage", "another machine", "stale copy", "launcher restart", "rewind"]
FAULTS_IN_A_RUN = 5
EPOCHS = 12
FORKED = "have each gone on without the other"


def victim(kit, room_until=None, crash_after=None, **options):
    taken = []

    def at_step(run, step, model):
        taken.append(step.index)
        if room_until is not None and step.index >= room_until:
            # The kernel refuses to let any file grow past this size, which no checkpoint fits in.
            import resource

            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))
        if len(taken) == crash_after and onward.dist.rank() == onward.dist.world_size() - 1:
            if Path("crashed").exists():
                os.kill(os.getpid(), signal.SIGTERM)
            else:
                Path("crashed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    options["constant"] = {"table": np.arange(140_000)}  # Checkpoints share it.
    return toys.train(kit, at_step=at_step, checkpoint_every=2, log_every=3, **options)[0]


def is_whole(path):
    with contextlib.suppress(onward.CheckpointError):
        Checkpoint.open(path).verify()
        return True
    return False


class Trial:
    """One run, from its start to its end. Each fault's method gives whether the fault landed."""

    def __init__(self, rng, ranks, bucket):
        self.rng, self.ranks, self.bucket = rng, ranks, bucket
        self.machines = [Path(tempfile.mkdtemp(dir=".")).absolute() for _ in range(3)]
        self.disk, self.jobs, self.backups = self.machines[0], [], []
        self.options = {"epochs": EPOCHS, "mirror": bucket.url}

    def checkpoints(self):
        return sorted(self.disk.glob("run/checkpoints/step-*"))

    def start(self, until_steps=1, pause=0.05, **options):
        """Returns once the job has taken so many steps, or has ended."""
        options |= {"pause": pause, "workers": self.rng.choice([0, 2]), **self.options}
        job = launch(victim, self.ranks, cwd=self.disk, **options)
        self.jobs.append(job)
        wait_for(lambda: job.output.count("took step") >= until_steps or None not in job.statuses)
        if FORKED in job.output:  # Do as the message says.
            del options["pause"]
            return self.start(until_steps, pause, **options, resume=True)
        return job

    def kill(self, number=signal.SIGKILL, until_steps=None):
        if until_steps is None:
            until_steps = int(self.rng.random() > 0.25)
        job = self.start(until_steps)
        time.sleep(self.rng.uniform(0, 0.3))
        is_running = set(job.statuses) == {None}
        job.send(
            number, self.rng.choice([None, self.rng.randrange(self.ranks)]) if until_steps else None
        )
        job.wait()
        return is_running

    def damage(self, *, cuts):
        self.kill(until_steps=6)  # There must be a whole checkpoint to go back to.
        if len(self.checkpoints()) < 2:
            return False
        path = self.rng.choice(sorted(self.checkpoints()[-1].iterdir()))
        content = bytearray(path.read_bytes())
        at = self.rng.randrange(len(content))
        content[at] ^= self.rng.randint(1, 255)
        path.write_bytes(content[:at] if cuts else content)
        return True

    def fill_disk(self):
        latest = int(self.checkpoints()[-1].name[5:]) if self.checkpoints() else 0
        job = self.start(pause=0, room_until=latest + self.rng.randint(0, 4))
        return set(job.wait().statuses) != {0}

    def outage(self):
        """The mirror is gone from the start, or it goes in the middle of a request."""
        if self.checkpoints() and self.rng.random() < 0.5:
            self.bucket.down = True
        else:
            self.bucket.cut_after = self.bucket.sent + self.rng.randint(10_000, 60_000)
        self.kill(until_steps=6)
        has_landed, self.bucket.down, self.bucket.cut_after = self.bucket.down, False, None
        return has_landed

    def move(self):
        self.disk = self.rng.choice([each for each in self.machines if each != self.disk])
        return self.kill(self.rng.choice([signal.SIGKILL, signal.SIGTERM]), until_steps=3)

    def put_back_old_copy(self):
        if not self.backups:
            return False
        shutil.rmtree(self.disk / "run", ignore_errors=True)
        shutil.copytree(self.rng.choice(self.backups), self.disk / "run")
        return self.kill(until_steps=3)

    def restart(self):
        """A rank is killed, `onward run` starts them all again, and a signal pauses them later."""
        options = {"kit": toys.Kit("torch"), "crash_after": 3, "resume": False, **self.options}
        variables = {"TEST_ARGUMENTS": pickle.dumps(options).hex(), "TEST_JOB": self.disk}
        words = ["run", "-n", self.ranks, "--restarts=1", Path("victim.py").absolute()]
        (self.disk / "crashed").unlink(missing_ok=True)
        with contextlib.chdir(self.disk):
            done = command(*words, **variables)
        if FORKED in done.stderr:
            return False
        assert done.returncode in (0, 75), done.stderr
        return "restart 1 of 1" in done.stderr

    def rewind(self):
        self.kill(until_steps=6)
        if not (whole := [x for x in self.checkpoints() if is_whole(x)]):
            return False
        done = command("rewind", self.disk / "run", "--step", int(self.rng.choice(whole).name[5:]))
        assert done.returncode == 0, done.stderr
        self.kill(signal.SIGTERM, until_steps=3)  # The mirror then has the rewound run.
        return True

    def deal(self, fault):
        """The job is over afterwards."""
        has_landed = {
            "SIGKILL": self.kill,
            "SIGTERM": lambda: self.kill(signal.SIGTERM),
            "changed byte": lambda: self.damage(cuts=False),
            "cut file": lambda: self.damage(cuts=True),
            "full disk": self.fill_disk,
            "mirror outage": self.outage,
            "another machine": self.move,
            "stale copy": self.put_back_old_copy,
            "launcher restart": self.restart,
            "rewind": self.rewind,
        }[fault]()
        if self.checkpoints():
            backup = Path(tempfile.mkdtemp(dir="."), "run")
            self.backups.append(shutil.copytree(self.disk / "run", backup))
        return has_landed

    def finish(self, unbroken, history):
        assert self.start(pause=0).results()[0] == unbroken, history
        mirrored = onward.open_run(f"{self.bucket.url}/run")
        assert (mirrored.status, mirrored.metrics) == ("finished", unbroken["rows"]), history
        self.disk = Path(tempfile.mkdtemp(dir=".")).absolute()  # A new machine takes no step.
        job = self.start()
        assert (job.results()[0], "took step" in job.output) == (unbroken, False), history
        for job in self.jobs:
            wait_for(lambda job=job: not job.survivors(), f"all processes to end after {history}")
        Job.end_all()


def chaos(faults, seed, bucket):
    """Gives how many faults of each kind were dealt, and the number of runs."""
    rng, dealt, runs, root = random.Random(seed), collections.Counter(), 0, bucket.url
    unbroken = {
        n: launch(victim, n, dir=f"unbroken{n}", epochs=EPOCHS).results()[0] for n in (1, 3)
    }
    while dealt.total() < faults:
        ranks, runs = (1, 3)[runs % 2], runs + 1
        bucket.url = f"{root}/{runs}"
        trial = Trial(rng, ranks, bucket)
        rarest = sorted(rng.sample(FAULTS, len(FAULTS)), key=dealt.__getitem__)
        history = rarest[: min(FAULTS_IN_A_RUN, faults - dealt.total())]
        rng.shuffle(history)
        if "stale copy" in history[:1]:  # There must be something to have copied.
            history.insert(0, "SIGTERM")
        for fault in history:
            dealt[fault] += trial.deal(fault)
        trial.finish(unbroken[ranks], f"run {runs} on {ranks} ranks, after {history}")
    return dealt, runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), s3.server() as port:
        bucket = s3.Bucket(port)
        os.environ.update(AWS_ENDPOINT_URL=bucket.endpoint, AWS_MAX_ATTEMPTS="1", **s3.NO_ACCOUNT)
        try:
            dealt, runs = chaos(**vars(parser.parse_args()), bucket=bucket)
        finally:
            Job.end_all()
    print(f"{dealt.total()} faults in {runs} runs: {dict(dealt)}")
    print("Each run, and its mirror, ended with the unbroken run's bits and metrics.")
    print("No process was left behind.")
