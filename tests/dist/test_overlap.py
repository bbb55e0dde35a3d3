"""Whether gradients are exchanged during the backward pass of a compiled model."""

import pytest

import onward

from processes import launch

pytest.importorskip("torch")


def collectives_before_each_backward_graph():
    """For each way to compile, the collectives under way when each graph of a backward pass ran."""
    import torch
    from functorch.compile import make_boxed_func, nop
    from torch._dynamo.backends.common import aot_autograd

    from onward.dist import world

    class Layers(torch.nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = layer(x)
            return x

    def backward_compiler(graph, _):
        return make_boxed_func(lambda *inputs: (counts.append(count()), graph(*inputs))[1])

    backend, found = aot_autograd(fw_compiler=nop, bw_compiler=backward_compiler), {}
    with onward.start(dir="run") as run, world.group().counting() as count:
        for steps, way in enumerate(("whole", "each block"), 1):
            # Each block has over 1 MiB, which is the size of DDP's bucket for the first layers.
            blocks = [Layers([torch.nn.Linear(520, 520, bias=False)]) for _ in range(3)]
            model = run.parallel(Layers(blocks))
            run.track(model=model)
            for part in [model] if way == "whole" else blocks:
                part.compile(backend=backend)
            for step in run.steps(onward.Loader(torch.ones(2, 520), 2), steps=steps):
                for x in step:
                    counts, before = [], count()
                    step.backward(model(x).sum())
            found[way] = [each - before for each in counts]
    return found


def test_a_model_compiled_block_by_block_overlaps_and_one_compiled_whole_does_not():
    [found, _] = launch(collectives_before_each_backward_graph, 2).results()
    assert found["whole"] == [0]  # One graph, and nothing is sent before it has run.
    first, _, last = found["each block"]
    assert first == 0 < last
