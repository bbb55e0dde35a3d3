"""A transformer under each of torch's plans trains as on one rank, and resumes as any other.

`ALL_PAIRS=1` resumes each of the five plans as each of the others.
"""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import onward

from processes import command, launch

plans = pytest.importorskip("plans")


def trained(plan, **options):
    import plans

    return plans.train(plan, **options)


def paused(function, ranks, **options):
    job = launch(function, ranks, **options).wait()
    assert job.statuses == [75] * ranks, job.output


@pytest.fixture
def alone(torch_kit):
    """The plain model, with no plan and one rank, in a process of its own."""
    return lambda **options: launch(trained, plan="dp", dir="alone", **options).results()[0]


def assert_close(result, expected):
    assert result[0].keys() == expected[0].keys()
    for key, value in expected[0].items():
        np.testing.assert_allclose(result[0][key], value, atol=1e-5, err_msg=key)
    assert result[1] == [pytest.approx(row, abs=1e-5) for row in expected[1]]


@pytest.mark.parametrize("plan", plans.FIVE)
def test_a_plan_on_four_ranks_trains_as_one_rank_does_and_resumes_to_the_same_bits(plan, alone):
    unbroken = launch(trained, 4, plan=plan, dir="unbroken").results()
    assert_close(unbroken[0], expected := alone())
    peers = 2 if "tp" in plan else 1
    for step, [(numbers, _)] in expected[2].items():
        by_rank = [seen[step] for *_, seen in unbroken]
        assert by_rank == [each for each in by_rank[::peers] for _ in range(peers)]
        assert [n for [(share, _)] in by_rank[::peers] for n in share] == numbers
        assert len({draw for [(_, draw)] in by_rank}) == 4 // peers
    paused(trained, 4, plan=plan, stop_at=2)
    np.testing.assert_equal(launch(trained, 4, plan=plan).results()[0][:2], unbroken[0][:2])


A_FEW = [("hsdp", "fsdp+tp"), ("fsdp+tp", "tp+sp"), ("tp+sp", "dp")]


@pytest.mark.parametrize(
    ("before", "after"),
    list(itertools.permutations(plans.FIVE, 2)) if os.environ.get("ALL_PAIRS") else A_FEW,
)
def test_one_plan_resumes_as_another(before, after, alone):
    paused(trained, 4, plan=before, stop_at=3)
    assert_close(launch(trained, 4, plan=after).results()[0], alone())


def test_a_meta_model_with_dropout_and_uneven_micro_batches_is_that_of_one_process(alone):
    options = {"meta": True, "dropout": 0.2, "micro": 3}
    paused(trained, 4, plan="fsdp+tp", stop_at=2, **options)
    paused(trained, 1, plan="fsdp+tp", stop_at=4, **options)
    assert_close(launch(trained, 2, plan="tp", **options).results()[0], alone(**options))


def test_terms_of_gradients_and_moments_resume_exactly_and_are_added_up_for_another_plan(alone):
    """Sequence parallelism leaves them so for the norms, when no data axis makes them settle."""
    options = {"plan": "tp+sp", "kind": "SGD", "every": 2}
    unbroken = launch(trained, 2, dir="unbroken", **options)
    paused(trained, 2, stop_at=3, **options)
    with safetensors.safe_open("run/checkpoints/step-00000003/optimizer.safetensors", "np") as file:
        assert '"terms"' in file.metadata()["onward.tree"]
    shutil.copytree("run", "moved")
    np.testing.assert_equal(
        launch(trained, 2, **options).results()[0][:2], unbroken.results()[0][:2]
    )
    moved = launch(trained, 4, dir="moved", **options | {"plan": "fsdp within nodes"})
    assert_close(moved.results()[0], alone(kind="SGD", every=2))


@pytest.mark.parametrize("plan", ["hsdp", "tp+sp"])
def test_each_replica_is_written_once_and_the_export_is_whole(plan, torch_kit):
    weights = launch(trained, 4, plan=plan, width=128).results()[0][0]
    size = sum(x.nbytes for x in weights.values())
    for name, copies in (("model", 1), ("optimizer", 2)):
        files = Path("run/checkpoints/step-00000006").glob(f"{name}.*")
        assert size * copies < sum(path.stat().st_size for path in files) < size * copies * 1.08
    assert command("export", "run", "-o", "whole.safetensors").returncode == 0
    np.testing.assert_equal(safetensors.numpy.load_file("whole.safetensors"), weights)
    onward.open_run("run").load(model=(plain := plans.Transformer(128)))
    np.testing.assert_equal(plans.whole(plain), weights)


def verifying(**options):
    from onward.checkpoints.checkpoint import Checkpoint

    import plans

    read, verified, opened = Checkpoint.read, set(), set()

    def noting(self, file, *, verify=True):
        (verified if verify else opened).add(file)
        return read(self, file, verify=verify)

    Checkpoint.read = noting
    return plans.train("fsdp", **options)[1], verified, opened


def test_each_rank_verifies_and_opens_its_own_files_and_damage_in_any_is_found():
    paused(verifying, 2, stop_at=2, checkpoint_every=1)
    path = Path("run/checkpoints/step-00000002/optimizer.rank-1.safetensors")
    path.write_bytes(path.read_bytes()[:-5] + b"wrong")
    job = launch(verifying, 2)
    (rows, *first), (_, *second) = job.results()
    assert "optimizer.rank-1.safetensors is damaged" in job.outputs[0]
    assert "Going back to step 1" in job.outputs[0]
    assert first == [{"model.safetensors", "optimizer.safetensors"}] * 2
    assert second == [{"model.rank-1.safetensors", "optimizer.rank-1.safetensors"}] * 2
    assert [row["step"] for row in rows if "loss" in row] == [1, 2, 3, 4, 5, 6]


def piped(**options):
    import plans

    return plans.pipeline(**options)


def test_a_pipeline_resumes_to_the_same_bits_and_exports_a_whole_model():
    options = {"dropout": 0.2, "norm": True, "checkpoint_every": 2, "log_every": 1}
    weights, rows = launch(piped, 2, dir="unbroken", **options).results()[0]
    assert launch(piped, 2, kill_at=3, **options).wait().statuses == [-9, -9]
    resumed = launch(piped, 2, **options)
    np.testing.assert_equal(resumed.results()[0], (weights, rows))
    assert "Step 3 repeated the last attempt bit for bit" in resumed.output
    assert command("export", "run", "-o", "whole.safetensors").returncode == 0
    np.testing.assert_equal(safetensors.numpy.load_file("whole.safetensors"), weights)
    assert {"words.weight", "blocks.0.norm2.running_mean", "blocks.1.mlp.up.bias", "head.bias"} < {
        *weights
    }


def test_a_pipeline_moves_between_meshes_and_trains_as_one_stage_does():
    alone = launch(piped, dir="alone", meta=True)
    paused(piped, 4, meta=True, stop_at=2)
    paused(piped, 1, meta=True, stop_at=3)
    paused(piped, 4, meta=True, fsdp=True, stop_at=4)
    assert_close(launch(piped, 2, meta=True).results()[0], alone.results()[0])
