"""The public surface, and what importing it costs."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import onward

from processes import launch

SIGNATURES = """
build(spec, /, *args, within=None, **kwargs)
fill(section, key='base')
load_config(path, overrides=())
merge(*mappings)
parse_args(default=None, argv=None, *, aliases=None)
start(config=None, **settings)
open_run(dir)
Run.mesh(self, *, data='dp', **axes)
Run.parallel(self, model, *, sync=True)
Run.ignore(self, *objects)
Run.track(self, **objects)
Run.steps(self, loader=None, *, steps=None, epochs=None)
Run.epochs(self, n)
Run.batches(self, loader)
Run.gather(self, x)
Run.evaluate(self, name, loader)
Run.log_image(self, name, image)
Run.save(self, *, keep=False)
Run.stop(self, reason='the script asked to')
Run.close(self)
Step.every(self, n)
Step.backward(self, loss, over=None)
Step.sum(self, fn)
Loader(dataset, batch_size, *, micro_batch_size=None, shuffle=True, drop_last=False, seed=None, \
num_workers=0, collate_fn=None, order=None, weights=None, sharded=False)
Mix(datasets, weights)
Shards(files, *, read=None, transform=None, pack=None, lanes=32, skip_bad=0)
cycle(loader)
pad(tensors, multiple_of=1, value=0, dims=None)
Padded(values, is_padding, sizes)
setup_logging(dir=None, *, verbose=False)
Meter.update(self, value, n=1)
MetricLog(path=None, *, columns=None, every=50, step=0)
accuracy(logits, target, k=1, *, ignore_index=-100)
warmup_cosine(peak, *, steps, warmup=0, start=0.0, end=0.0, cycles=0.5)
set_lr(optimizer, lr)
decay_groups(model, weight_decay, skip=(), skip_1d=True)
orthogonal_(tensor, gain=1.0)
save(path, state)
load(path, *, framework=None)
dist.mean(x)
dist.sum(x)
dist.gather(obj)
dist.broadcast(obj, source=0)
"""


def test_the_public_names_and_their_arguments_are_frozen():
    names = {"Config", "OnwardError", "ConfigError", "CheckpointError", "schedules"}
    for line in SIGNATURES.strip().splitlines():
        path = line.partition("(")[0].split(".")
        names.add(path[0])
        thing = getattr(onward, path[0])
        parameters = inspect.signature(getattr(thing, path[1]) if path[1:] else thing).parameters
        bare = inspect.Signature(
            [each.replace(annotation=each.empty) for each in parameters.values()]
        )
        assert f"{'.'.join(path)}{bare}" == line
    assert set(onward.__all__) == names
    assert " ".join(onward.dist.__all__) == (
        "barrier broadcast gather is_distributed is_main is_node_main local_rank main_first mean "
        "print rank sum world_size"
    )


def test_importing_takes_no_framework_and_configs_take_no_numpy():
    def imported(statement):
        script = f"import sys, onward; {statement}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    assert not imported("onward.load_config, onward.parse_args") & {"numpy", "torch", "paddle"}
    assert not imported("[getattr(onward, name) for name in onward.__all__]") & {"torch", "paddle"}


def without_a_framework():
    with onward.start() as run:
        batches = [x for step in run.steps(onward.Loader([(1, "a")] * 2, 2), steps=1) for x in step]
    try:
        onward.load("any", framework="torch")
    except onward.OnwardError as error:
        return repr(batches), str(error)
    return None


def test_a_run_needs_no_framework_and_what_does_says_what_to_install():
    expected = (
        "[[array([1, 1]), ['a', 'a']]]",
        "This needs torch. Install it, or onward's `torch` extra.",
    )
    assert launch(without_a_framework, 1, "none").results() == [expected]


def public_members(obj):
    return " ".join(sorted(name for name in dir(obj) if not name.startswith("_")))


def test_the_public_classes_show_no_internals():
    with onward.start(dir="run") as run:
        loader = onward.Loader(range(2), 1)
        for step in run.steps(loader, steps=1):
            with run.evaluate("test", loader) as evaluation:
                objects = [run, step, evaluation, run.log, onward.MetricLog(), loader]
    assert [public_members(obj) for obj in (*objects, onward.open_run("run"))] == [
        "batches close config device dir epochs evaluate gather ignore log log_image mesh "
        "parallel resumed save seed steps stop track",
        "backward ends_epoch epoch every index sum",
        "collect is_repeat log results",
        "declare forward_to latest step sum",
        "close commit declare flush forward_to latest step sum",
        "batch_size close dataset drop_last epoch indices load_state_dict micro_batch_size "
        "num_workers seed set_epoch shuffle state_dict",
        "checkpoints config dir files journal load metrics name read status",
    ]


def test_the_reference_is_current_and_describes_every_public_name_and_argument():
    maker = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "make_reference.py"))
    assert maker["PAGE"].read_text() == maker["page"](), "Run `make reference`."
    entries = [entry for topic in maker["TOPICS"] for entry in maker["entries"](topic)]
    assert {name.partition(".")[0] for name, _ in entries} >= {*onward.__all__} - {"warmup_cosine"}
    undescribed = [
        f"{name}({argument})"
        for name, entry in entries
        for argument in getattr(maker["arguments"](name, entry), "parameters", ())
        if not re.search(rf"\b{argument}:", entry.__doc__)
    ]
    assert undescribed == []
