"""Models that FSDP shards resume on the same number of ranks, and on another."""

import numpy as np
import pytest
import safetensors.numpy

import onward
from onward import dist

import toys
from processes import launch
from resuming import moved


def sharded(kit, shard=True, every=1, **settings):
    from torch.distributed.fsdp import fully_shard

    def whole(tensor):
        return kit.array(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor)

    with onward.start(**{"dir": "run", **settings}) as run:
        model = kit.nn.Sequential(*kit.net(norm=False), kit.nn.Linear(3, 1), kit.nn.Linear(1, 3))
        if shard and dist.is_distributed():
            fully_shard(model[0]), fully_shard(model)
        optimizer = kit.optimizer("AdamW", onward.decay_groups(run.parallel(model), 0.1), 0.01)
        run.track(model=model, optimizer=optimizer)
        restored = {name: whole(value) for name, value in model.state_dict().items()}
        restored["moment"] = (
            whole(optimizer.state[model[0].weight]["exp_avg"]) if run.resumed else None
        )
        run.ignore(restored)
        for step in run.steps(onward.Loader(toys.Noisy(kit), 12, micro_batch_size=3), steps=6):
            for x, y in step:
                step.backward(loss := kit.loss(model, x, y))
                run.log(loss=loss)
            run.log(norm=kit.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            if step.every(every):
                kit.update(optimizer)
            with run.evaluate(
                "test", onward.Loader((*toys.arrays(7), np.arange(7)), 6)
            ) as evaluation:
                for x, y, numbers in evaluation:
                    evaluation.log(loss=kit.loss(model, x, y))
                    evaluation.collect(numbers=numbers)
            assert evaluation.results["numbers"].tolist() == list(range(7))
        weights = {name: whole(value) for name, value in model.state_dict().items()}
    return weights, onward.open_run(run.dir).metrics, restored


def test_fsdp_resumes_bit_for_bit_on_three_ranks(torch_kit):
    unbroken = moved(sharded, [(3, None)], dir="unbroken")
    np.testing.assert_equal(
        moved(sharded, [(3, 2), (3, None)], checkpoint_every=1)[:2], unbroken[:2]
    )
    pieces = [
        onward.open_run("run").dir / "checkpoints/step-00000006" / f"model{r}.safetensors"
        for r in ("", ".rank-1", ".rank-2")
    ]
    assert [safetensors.numpy.load_file(path)["0.weight"].shape[0] for path in pieces] == [6, 6, 4]
    finished = [
        moved(sharded, [(ranks, None)], shard=shard)[2]
        for ranks, shard in ((3, True), (2, True), (1, False))
    ]
    np.testing.assert_equal(finished[1:], finished[:2])
    nn = torch_kit.nn
    onward.open_run("run").load(
        model=(plain := nn.Sequential(*torch_kit.net(norm=False), nn.Linear(3, 1), nn.Linear(1, 3)))
    )
    np.testing.assert_equal(torch_kit.weights(plain), unbroken[0])


def test_fsdp_reshards_from_two_to_one_to_three_and_trains_as_a_plain_model_does():
    weights, rows, _ = moved(sharded, [(2, 2), (1, 4), (3, None)])
    expected, expected_rows, _ = moved(sharded, [(1, None)], dir="plain")
    for name, value in expected.items():
        np.testing.assert_allclose(weights[name], value, atol=1e-5)
    assert rows == [pytest.approx(row, rel=1e-4) for row in expected_rows]


@pytest.mark.parametrize("shard", [True, False])
def test_gradients_that_add_up_over_steps_move_between_ranks(shard):
    weights, _, _ = moved(sharded, [(2, 4), (1, 5), (3, None)], shard=shard, every=3)
    for name, value in moved(sharded, [(1, None)], dir="plain", every=3)[0].items():
        np.testing.assert_allclose(weights[name], value, atol=1e-5)


def sharded_on_an_old_torch(kit):
    from torch.distributed.fsdp import fully_shard

    kit.lib.__version__ = type(kit.lib.__version__)("2.8.0")
    with onward.start(dir="run") as run:
        run.parallel(fully_shard(kit.net()))


def test_fsdp_on_the_cpu_is_refused_where_torch_gets_its_gradients_wrong():
    assert "FSDP needs torch 2.13" in launch(sharded_on_an_old_torch, 2).wait().output
