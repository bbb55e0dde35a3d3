"""`run.mesh`: what follows the mesh besides the model, and the mistakes that are refused."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onward
from onward import dist
from onward.dist.mesh import Mesh

from processes import command, launch


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), min_size=1, max_size=4))
def test_data_ranks_are_the_coordinates_along_the_data_axes(axes):
    sizes, is_data = zip(*axes, strict=True)
    mesh = Mesh(
        {str(n): size for n, size in enumerate(sizes)},
        tuple(str(n) for n in np.flatnonzero(is_data)),
    )
    coordinates = [tuple(np.compress(is_data, each)) for each in np.ndindex(sizes)]
    assert mesh.data_ranks == tuple(map(sorted(set(coordinates)).index, coordinates))


def reading(kit):
    """What each rank is given by each kind of data, and what is counted of that."""
    from torch.utils.data import DataLoader, DistributedSampler

    class Counting:
        def __iter__(self):
            return iter(range(100))

    seen = {}
    with onward.start(dir="run") as run:
        mesh = run.mesh(dp=-1, tp=2)["dp"]
        model = run.parallel(kit.lib.nn.Linear(1, 1, bias=False))
        run.track(model=model)
        run.ignore(seen)
        seen["plain"] = [x.tolist() for x in onward.Loader(np.arange(8), 4, shuffle=False)]
        sources = {
            "stream": Counting(),
            "shards": onward.Shards(
                "*.jsonl", transform=lambda rows: [x["n"] for x in rows], lanes=2
            ),
        }
        for total, (name, source) in enumerate(sources.items(), 1):
            loader = onward.Loader(source, 4)
            seen[name] = [x.tolist() for step in run.steps(loader, steps=3 * total) for x in step]
        sampler = DistributedSampler(range(8), mesh.size(), mesh.get_local_rank(), shuffle=False)
        meter = onward.Meter()
        for _ in run.epochs(1):
            for _, x in run.batches(DataLoader(range(8), 4, sampler=sampler)):
                model(x[:, None].float()).mean().backward()
                meter.update(x.float().mean(), len(x))
                seen["own"] = (
                    x.tolist(),
                    run.gather(x).tolist(),
                    model.weight.grad.item(),
                    kit.draw(),
                )
        seen["meter"] = meter.over_ranks().state_dict()
        with run.evaluate("test", onward.Loader(sources["shards"], 4)) as evaluation:
            for x in evaluation:
                evaluation.collect(x=x)
        seen["evaluated"] = sorted(evaluation.results["x"].tolist())
    return seen


def test_peers_get_the_same_samples_from_every_kind_of_data_and_each_counts_once(write):
    for file in range(2):
        write(f"{file}.jsonl", "".join(json.dumps({"n": 7 * file + n}) + "\n" for n in range(7)))
    first, peer, second, its_peer = launch(reading, 4).results()
    assert (first, second) == (peer, its_peer)
    assert (first["plain"], second["plain"]) == ([[0, 1], [4, 5]], [[2, 3], [6, 7]])
    assert (first["stream"], second["stream"]) == (
        [[0, 1], [4, 5], [8, 9]],
        [[2, 3], [6, 7], [10, 11]],
    )
    assert len({n for batch in first["shards"] + second["shards"] for n in batch}) == 12
    assert first["own"][:3] == ([0, 2, 4, 6], [0, 2, 4, 6, 1, 3, 5, 7], 3.5)
    assert first["own"][3] != second["own"][3]
    assert first["meter"] == {"sum": 28, "count": 8}
    assert first["evaluated"] == list(range(14))


def mistaken(kit, names):
    """Makes each mistake in a run of its own, and gives the errors."""
    import torch
    from torch.distributed import init_device_mesh
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    from torch.utils.data import DataLoader, DistributedSampler

    import plans

    def train(run, model):
        run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)))
        for step in run.steps(onward.Loader(plans.tokens(), 4), steps=3):
            for x, y, _ in step:
                step.backward(plans.loss_of(model(x), y))
            kit.update(optimizer)

    def on_own_mesh():
        model = plans.Transformer()
        plans.tensor_parallel(model, init_device_mesh("cpu", (2,)), by_sequence=False)
        return model

    def unknown_mesh(run):
        run.parallel(on_own_mesh())

    def unknown_mesh_without_sync(run):
        run.parallel(on_own_mesh(), sync=False)

    def teacher_on_unknown_mesh(run):
        teacher = on_own_mesh()  # noqa: F841
        train(run, run.parallel(plans.Transformer()))

    def stages_without_mesh(run):
        run.parallel(plans.Transformer().keep_stage(dist.rank(), 2))

    def pipeline_without_mesh(run):
        model = run.parallel(plans.Transformer().keep_stage(dist.rank(), 2), sync=False)
        schedule = ScheduleGPipe(PipelineStage(model, dist.rank(), 2, run.device), 2, plans.loss_of)
        run.track(model=model)
        for step in run.steps(onward.Loader(plans.tokens(), 4), steps=2):
            for x, y, _ in step:
                schedule.step(target=y) if dist.rank() else schedule.step(x)

    def equal_shards(run):
        with torch.device("meta"):
            plans.shard(model := plans.Transformer(), init_device_mesh("cpu", (2,)))
        model.to_empty(device="cpu")
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter)
        train(run, run.parallel(model))

    def norm_outside_plan(run):
        model = plans.Transformer()
        plans.tensor_parallel(model, run.mesh(tp=2), by_sequence=True)
        model.blocks["0"].norm2 = torch.nn.LayerNorm(16)
        train(run, run.parallel(model))

    def sampler_of_all_ranks(run):
        run.mesh(tp=2)
        list(run.batches(DataLoader(range(8), 2, sampler=DistributedSampler(range(8)))))

    def unseeded_augmentation(run):
        def augmented(samples):
            return np.random.default_rng().normal(samples)

        run.mesh(tp=2)
        for step in run.steps(onward.Loader(range(8), 4, collate_fn=augmented), steps=3):
            list(step)

    def too_many(run):
        run.mesh(dp=-1, tp=4)

    def too_late(run):
        run.track(state={})
        run.mesh(tp=2)

    def exact(run):
        run.mesh(tp=2)

    errors = {}
    for name, case in [pair for pair in locals().items() if pair[0] in names]:
        try:
            with onward.start(dir=name, exact=name == "exact") as run:
                case(run)
        except onward.OnwardError as error:
            errors[name] = str(error)
    return errors


def test_each_mistake_is_refused_with_its_way_out():
    expected = {
        "unknown_mesh": "Take the mesh from the run",
        "unknown_mesh_without_sync": "Take the mesh from the run",
        "teacher_on_unknown_mesh": "compute with this Transformer together",
        "stages_without_mesh": "stages of a pipeline, declare its axis",
        "pipeline_without_mesh": "compute with this pipeline together",
        "equal_shards": "All shards of this FSDPTransformer begin with the same values",
        "norm_outside_plan": "`SequenceParallel()` for a norm",
        "sampler_of_all_ranks": "get_local_rank()",
        "unseeded_augmentation": "that it makes without a seed",
        "too_many": "needs a multiple of 4 ranks, and there are 2",
        "too_late": "call it right after `start`",
        "exact": "Turn `exact` off",
    }
    for errors in launch(mistaken, 2, names=list(expected)).results():
        for name, text in expected.items():
            assert text in errors[name]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({}, "a number of ranks for each axis"),
        ({"dp": -1, "tp": -1}, "One axis may have -1"),
        ({"dp": 0}, "a number of ranks"),
        ({"replicate": 2, "shard": 2}, "has no 'dp'. It has `replicate`, `shard`"),
    ],
)
def test_axes_that_make_no_mesh_are_refused(torch_kit, axes, message):
    with onward.start(dir="run") as run, pytest.raises(onward.OnwardError, match=message):
        run.mesh(**axes)


@pytest.mark.parametrize("kit", ["paddle"], indirect=True)
def test_a_mesh_on_paddle_is_refused(kit):
    with onward.start(dir="run") as run, pytest.raises(onward.OnwardError, match="needs torch"):
        run.mesh(dp=-1)


def test_a_meta_model_keeps_its_ties_takes_its_own_initial_values_and_must_have_all(torch_kit):
    torch, nn = torch_kit.lib, torch_kit.nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
            self.head.weight, self.scale = self.words.weight, nn.Parameter(torch.ones(3))

        def init_weights(self):
            nn.init.constant_(self.head.bias, 7)

    with onward.start(dir="run") as run:
        with torch.device("meta"):
            model, other = Model(), Model()
        run.track(model=run.parallel(model), other=run.parallel(other))
        assert model.head.weight is model.words.weight
        assert model.head.bias.tolist() == [7] * 9
        assert 0.1 < model.words.weight.std() < 1
        assert not model.words.weight.equal(other.words.weight)
        with pytest.raises(onward.OnwardError, match="nothing has given values to `scale`"):
            next(iter(run.steps(steps=1)))
        onward.active_run.get().close()


def test_onward_check_takes_a_script_from_its_mesh_to_one_process(write):
    write("train.py", "import plans\nplans.train('fsdp+tp')\n")
    done = command("check", "-n", 2, "--steps", 4, "train.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "It resumes exactly on 2 ranks" in done.stdout
    assert "its weights agree to rounding" in done.stdout


def from_two_stages_to_one(kit):
    """Gives the errors."""
    import torch

    def train(stages, name, **settings):
        try:
            with onward.start(dir=name, **settings) as run:
                pp = run.mesh(pp=stages, dp=-1)["pp"]
                whole = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
                whole[1].weight = whole[int(name != "tied")].weight
                model = run.parallel(whole[pp.get_local_rank() :][: 2 // stages])
                ema = {key: x.clone() for key, x in model.state_dict().items() if name == "ema"}
                run.track(model=model, ema=ema)
                for _ in run.steps(steps=2):
                    model[0].weight.data += pp.get_local_rank()
        except (SystemExit, onward.OnwardError) as error:
            return str(error)

    train(2, "tied", stop_at=1), train(2, "ema", stop_at=1)
    return train(1, "tied"), train(1, "ema")


def test_what_a_pipeline_has_parted_is_not_joined_silently():
    job = launch(from_two_stages_to_one, 2)
    tied, ema = job.results()[0]
    assert "`0.weight` and `1.weight` are tied in this model" in tied
    assert "its own tensors in `ema`" in ema
    assert job.output.count("`0.weight` and `1.weight` are in different stages") == 1
