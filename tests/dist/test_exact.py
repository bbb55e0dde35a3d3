"""With `exact`, any number of ranks gives the same bits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import onward
from onward import OnwardError, dist
from onward.data.split import shard_range
from onward.dist.exact import Subtrees

import toys
from processes import launch
from resuming import STAGES, moved
from toys import toy


def test_exact_gives_the_bits_of_one_rank_over_four_two_and_three(framework):
    options = {"micro_batch_size": 2, "exact": True}
    [(unbroken, _)] = launch(toy, 1, framework, dir="unbroken", **options).results()
    assert moved(toy, STAGES, framework, **options)[0] == unbroken


@given(st.integers(1, 70), st.integers(1, 9))
def test_the_tree_is_the_same_however_it_is_split_and_a_rank_holds_little(leaves, ranks):
    def tree(first, width):
        if width == 1:
            return first
        left = tree(first, half := width // 2)
        return (left, tree(first + half, half)) if first + half < leaves else left

    whole = Subtrees(leaves, lambda *pair: pair)
    for rank in range(ranks):
        local, numbers = Subtrees(leaves, lambda *pair: pair), shard_range(leaves, rank, ranks)
        for leaf in numbers:
            local.push((leaf, 1), leaf)
            assert len(local.held) <= 2 * len(numbers).bit_length()
        for held in local.held:
            whole.push(*held)
    assert [value for _, value in whole.held] == [tree(0, 128)]


def test_exact_says_what_it_needs(torch_kit):
    with pytest.raises(OnwardError, match="Give the Loader a `micro_batch_size`"):
        toys.train(torch_kit, exact=True)
    job = launch(toy, 3, dir="few", exact=True, micro_batch_size=6).wait()
    assert "2 micro-batches for 3 ranks" in job.output


def gan(kit, **settings):
    """Two passes to a step, two optimizers, an EMA copy, clipping, and a frozen layer."""
    import copy

    with onward.start(**{"dir": "run", **settings}) as run:
        generator = run.parallel(
            kit.nn.Sequential(kit.nn.Linear(2, 8), kit.nn.Tanh(), kit.nn.Linear(8, 6))
        )
        critic, ema = run.parallel(kit.net()), copy.deepcopy(generator)
        kit.freeze(generator[0].bias)
        optimizers = [
            kit.optimizer("Adam", model.parameters(), 0.01) for model in (critic, generator)
        ]
        run.track(generator=generator, critic=critic, ema=ema, optimizers=optimizers)
        for step in run.steps(onward.Loader(toys.arrays(), 12, micro_batch_size=2), steps=6):
            for x, _ in step:
                fake = generator(kit.lib.randn([len(x), 2]))
                step.backward(critic(fake.detach()).exp().mean())
                step.backward(-critic(x).tanh().mean())
            assert all(gradient is None for gradient in kit.gradients(generator).values())
            kit.nn.utils.clip_grad_norm_(critic.parameters(), 0.1)
            kit.update(optimizers[0])
            for x, _ in step:
                step.backward(loss := -critic(generator(kit.lib.randn([len(x), 2]))).tanh().mean())
                run.log(loss=loss)
            kit.update(optimizers[1])
            optimizers[0].zero_grad() if kit.is_torch else optimizers[0].clear_grad(False)
            with kit.lib.no_grad():
                for mean, latest in zip(ema.parameters(), generator.parameters(), strict=True):
                    mean.add_((latest - mean) * 0.1)
    bits = kit.bits(generator, critic, ema, *optimizers)
    assert len(set(dist.gather(bits))) == 1
    return bits, onward.open_run(run.dir).metrics


def test_a_gan_resumes_exactly_and_with_exact_on_any_ranks(framework):
    assert moved(gan, [(3, 3), (3, None)], framework) == moved(gan, [(3, None)], framework, dir="a")
    options = {"framework": framework, "exact": True}
    assert moved(gan, [(2, 3), (3, None)], dir="b", **options) == moved(
        gan, [(1, None)], dir="c", **options
    )
