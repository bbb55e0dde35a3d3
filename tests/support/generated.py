"""Scripts built from a menu, each killed or paused and resumed: `make scripts`.

A script with a mistake must resume exactly or be refused. One without must resume exactly.
"""

import argparse
import collections
import contextlib
import random
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

from processes import Job


class Part(NamedTuple):
    """Code for each place in the script, and the objects to track."""

    setup: str = ""
    tracks: str = ""
    before: str = ""  # In the step, before its micro-batches.
    loss: str = ""  # Added to the loss.
    inside: str = ""  # In a micro-batch, after the backward pass.
    after: str = ""  # After the update.


MODELS = {
    "linear": "nn.Linear(6, 3)",
    "dropout": "nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Dropout(0.2), nn.Linear(9, 3))",
    "batch norm": "nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Linear(9, 3))",
    "spectral norm": "nn.Sequential(nn.utils.spectral_norm(nn.Linear(6, 9)), nn.Linear(9, 3))",
    "attention": "nn.Sequential(nn.TransformerEncoderLayer(6, 2, 8), nn.Linear(6, 3))",
}
OPTIMIZERS = {
    "momentum": "torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)",
    "AdamW": "torch.optim.AdamW(onward.decay_groups(model, 0.1), 0.01)",
    "wrapped": "Wrapper(torch.optim.RMSprop(model.parameters(), 0.01))",
    "owned by rank": "Owned(model.parameters(), {'lr': 0.05})",
}
DATA = {
    "arrays": "onward.Loader((X, Y), 12)",
    "micro-batches": "onward.Loader((X, Y), 12, micro_batch_size=3)",
    "augmented": "onward.Loader(Augmented(), 12)",
    "workers": "onward.Loader(Augmented(), 12, num_workers=1)",
    "stream": "onward.Loader(Stream(), 12)",
    "no loader": "None",
}
LOOPS = {
    "one loop": ([12], "step", "True"),
    "two loops": ([4, 12], "step", "True"),
    "accumulating": ([12], "step", "step.every(3)"),
    "progress bar": ([12], "_, step", "True"),
}
EMA = "for a, b in zip(ema.parameters(), model.parameters()):\n    a.data.lerp_(b.data, 0.3)"
STATE = {
    "scheduler": Part(
        "scheduler = torch.optim.lr_scheduler.StepLR(inner, 3, 0.5)",
        "scheduler",
        after="scheduler.step()",
    ),
    "ema": Part("ema = copy.deepcopy(bare)", "ema", after=EMA + "\nresult['ema'] = ema"),
    "generator": Part(
        "rng = np.random.default_rng(1)", "rng", "scale = rng.random()", "loss * scale"
    ),
    "second loader": Part(
        "extra = onward.cycle(onward.Loader(X[:20], 8))",
        "extra",
        "more = next(extra)",
        "loss * more.mean().abs()",
    ),
    "scaler": Part(
        "scaler = torch.amp.GradScaler('cpu', 2.0, growth_interval=3)",
        "scaler",
        loss="scaler.scale(loss)",
        after="scaler.update(scaler.get_scale() * 1.1)",
    ),
}
HARMLESS = {
    "schedule": Part(before="onward.set_lr(optimizer, 0.05 / (1 + step.index))"),
    "meters": Part(
        "meter, t0, seen = onward.Meter(), time.time(), 0",
        inside="meter.update(loss.item())\nseen += len(x)",
        after="run.log(smooth=meter.mean, dt=time.time() - t0)\nt0 = time.time()",
    ),
    "evaluation": Part(
        "test = onward.Loader((X[:7], Y[:7]), 4)",
        after="if step.every(2):\n    with run.evaluate('test', test) as evaluation:\n"
        "        for x, y in evaluation:\n"
        "            evaluation.log(loss=cross_entropy(model(x), y))",
    ),
    "validation iterator": Part(
        "val_iter = onward.cycle(torch.utils.data.DataLoader(X, 2))", after="next(val_iter)"
    ),
    "attack": Part(
        after="delta = torch.zeros(6, requires_grad=True)\nattack = torch.optim.Adam([delta])\n"
        "(delta - 1).square().sum().backward()\nattack.step()"
    ),
    "teacher": Part(
        "teacher = copy.deepcopy(bare).eval().requires_grad_(False)", loss="teacher(x).mean()"
    ),
    "tracked counter": Part("state = {'n': 0}", "state", "state['n'] += 1", "loss / state['n']"),
    "centre": Part("centre = torch.zeros(1)", "centre", "centre += 0.1", "loss * centre.sum()"),
}
MISTAKES = {
    "rebound": Part("mean = torch.zeros(1)", "mean", "mean = mean + 0.1", "loss * mean.sum()"),
    "counter": Part("global_step = 0", "", "global_step += 1", "loss / global_step"),
    "set once": Part(
        "options = argparse.Namespace(mode='a')",
        "",
        "if step.index == 1:\n    options.mode = 'b'",
        "loss * (options.mode == 'b')",
    ),
    "written weight": Part(inside="next(model.parameters()).data[0] = x.mean()"),
    "plain backward": Part(inside="cross_entropy(bare(x), y).backward()"),
    "one batch": Part(before="rows = torch.randint(48, (6,))"),
    "untracked optimizer": Part(),
    **{f"untracked {name}": part._replace(tracks="") for name, part in STATE.items()},
}
SEEN_ONLY_BY_REPEATING = ("counter", "set once")

SCRIPT = """
import argparse, copy, hashlib, os, random, signal, time
import numpy as np, torch, onward
from torch import nn
from torch.nn.functional import cross_entropy

X = torch.randn(48, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)

class Augmented:
    def __init__(self):
        self.rng = np.random.default_rng()
    def __len__(self):
        return 48
    def __getitem__(self, index):
        return X[index] + 0.1 * (random.random() + self.rng.random()), Y[index]

class Stream:
    def __iter__(self):
        return ((X[index], Y[index]) for index in random.sample(range(48), 48))

class Wrapper:
    def __init__(self, inner):
        self.inner = inner
    def __getattr__(self, name):
        return getattr(self.inner, name)

class Owned(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for number, p in enumerate(self.param_groups[0]["params"]):
            owner = number % onward.dist.world_size()
            if owner == onward.dist.rank():
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                p.sub_(velocity.mul_(0.9).add_(p.grad), alpha=self.param_groups[0]["lr"])
            p.copy_(onward.dist.broadcast(p.detach(), owner))

def main(run):
    bare = {model}
    model = {parallel}
    optimizer = {optimizer}
    inner, loader = getattr(optimizer, "inner", optimizer), {data}
    result = dict(model=bare)
{setup}
    run.track({tracks})
    for total in {totals}:
        for {target} in {steps}:
            if str(step.index) == os.environ.get("KILL_AT"):
                saved = (step.index - 1) // 4 * 4
                while saved > 0 and onward.open_run(run.dir).checkpoints[-1:] < [saved]:
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)
{before}
            for batch in step:
                {draw}
                x, y = batch or (X[rows], Y[rows])
                loss = cross_entropy(model(x), y)
                loss = loss{loss}
                {backward}
{inside}
            if {updates}:
                optimizer.step()
                optimizer.zero_grad()
{after}
    values = [x.numpy().tobytes() for each in result.values() for x in each.state_dict().values()]
    onward.dist.print("bits", hashlib.sha1(b"".join(values)).hexdigest(), force=True)

with onward.start(checkpoint_every=4, log_every=1) as run:
    main(run)
"""


class Case(NamedTuple):
    source: str
    ranks: int
    mistake: str | None
    stop: dict  # The variable that kills or pauses the first attempt.


def generate(seed):
    rng = random.Random(seed)
    ranks, mistake = rng.choice([1, 2]), rng.choice([None, rng.choice(list(MISTAKES))])
    menu = {name: part for name, part in (STATE | HARMLESS).items() if name not in (mistake or "")}
    parts = [menu[name] for name in rng.sample(sorted(menu), rng.randint(0, 4))]
    parts += [MISTAKES[mistake]] if mistake else []
    data = "no loader" if mistake == "one batch" else rng.choice(list(DATA))
    totals, target, updates = LOOPS[rng.choice(list(LOOPS))]
    own_ddp = ranks > 1 and rng.random() < 0.4
    is_plain = data != "micro-batches" and (own_ddp or ranks == 1) and rng.random() < 0.5
    names = ["model", *(["optimizer"] * (mistake != "untracked optimizer"))]
    names += [part.tracks for part in parts if part.tracks]

    def code(place, indent):
        return textwrap.indent("\n".join(getattr(part, place) for part in parts), " " * indent)

    steps = "run.steps(loader, steps=total)"
    source = SCRIPT.format(
        model=rng.choice(list(MODELS.values())),
        parallel="nn.parallel.DistributedDataParallel(bare)" if own_ddp else "run.parallel(bare)",
        optimizer=rng.choice(list(OPTIMIZERS.values())),
        data=DATA[data],
        tracks=", ".join(f"{name}={name}" for name in names),
        totals=totals,
        target=target,
        steps=steps if target == "step" else f"(pair for pair in enumerate({steps}))",
        draw="pass" if mistake == "one batch" else "rows = torch.randint(48, (6,))",
        loss="".join(f" + 0.1 * ({part.loss})" for part in parts if part.loss),
        backward="loss.backward()" if is_plain else "step.backward(loss)",
        updates=updates,
        setup=code("setup", 4),
        before=code("before", 12),
        inside=code("inside", 16),
        after=code("after", 12),
    )
    if mistake in SEEN_ONLY_BY_REPEATING:
        stop = {"KILL_AT": rng.choice([7, 11])}
    else:
        stop = {rng.choice(["KILL_AT", "KILL_AT", "ONWARD_STOP_AT"]): rng.randint(1, 11)}
    return Case(source, ranks, mistake, stop)


def bits(job):
    return [output.partition("bits ")[2].split()[0] for output in job.succeed().outputs]


def outcome(seed):
    """ "exact" or "refused". Anything else fails an assertion."""
    case = generate(seed)
    Path("train.py").write_text(case.source)
    jobs = []
    for variables in (case.stop, {}, {"ONWARD_DIR": "unbroken"}):
        jobs.append(job := Job(["train.py"], case.ranks, **variables).wait())
        if "OnwardError" in job.output:
            assert case.mistake, f"seed {seed}: a correct script was refused\n{job.output}"
            return "refused"
    assert 0 not in jobs[0].statuses, f"seed {seed} was not stopped"
    resumed, unbroken = bits(jobs[1]), bits(jobs[2])
    assert resumed == unbroken, f"seed {seed}: other bits with the mistake {case.mistake}"
    assert len(set(resumed)) == 1, f"seed {seed}: the ranks have parted"
    assert case.mistake or "findings" not in Path("unbroken/run.json").read_text(), seed
    return "exact"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", type=int, default=500)
    parser.add_argument("--first", type=int, default=0)
    arguments, counts = parser.parse_args(), collections.Counter()
    for seed in range(arguments.first, arguments.first + arguments.scripts):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            try:
                found = outcome(seed)
            except AssertionError as error:
                found = "WRONG"
                print(f"seed {seed}: {error}", flush=True)
            Job.end_all()
        counts["with a mistake" if generate(seed).mistake else "correct", found] += 1
    for (kind, found), count in sorted(counts.items()):
        print(f"{kind}: {count} {found}")
    raise SystemExit(any(found == "WRONG" for _, found in counts))
