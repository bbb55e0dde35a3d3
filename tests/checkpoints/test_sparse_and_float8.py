"""Sparse tensors, and the floating-point types that NumPy lacks."""

import numpy as np
import pytest

import onward
from onward import OnwardError
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tree import flatten

from processes import command
from resuming import resumed

FLOAT8 = ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def sparse(kit, indices, values, size=5):
    make = kit.lib.sparse_coo_tensor if kit.is_torch else kit.lib.sparse.sparse_coo_tensor
    return make(kit.tensor([indices]), kit.tensor(values), [size])


def entries(kit, x):
    parts = (x._indices(), x._values()) if kit.is_torch else (x.indices(), x.values())
    return [part.tolist() for part in parts]


def test_momentum_of_a_sparse_embedding_resumes_to_the_same_bits(torch_kit):
    def script(**settings):
        with onward.start(**settings) as run:
            model = torch_kit.nn.Embedding(7, 3, sparse=True)
            optimizer = torch_kit.optimizer("SGD", model.parameters(), 0.1, momentum=0.9)
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(onward.Loader(np.arange(40) % 7, 8), steps=8):
                for x in step:
                    step.backward(model(x).sin().sum())
                torch_kit.update(optimizer)
        momentum = optimizer.state[model.weight]["momentum_buffer"]
        return torch_kit.bits(model), entries(torch_kit, momentum)

    assert resumed(script, 4) == script(dir="unbroken")


def test_sparse_buffers_and_values_resume_with_their_repeated_indices(kit):
    def script(**settings):
        with onward.start(**settings) as run:
            model, held = kit.nn.Linear(1, 1), {"edges": sparse(kit, [0], [1.0])}
            model.register_buffer("fixed", sparse(kit, [3, 1, 3], [kit.draw(), 2.0, 3.0]))
            model.register_buffer("growing", sparse(kit, [0], [1.0]))
            run.track(model=model, held=held)
            for step in run.steps(steps=4):
                if step.index < 2:
                    model.growing = sparse(kit, [4, 4, 0], [kit.draw(), 1.0, 2.0])
                    held["edges"] = sparse(kit, [2, 2], [kit.draw(), 1.0])
        return [entries(kit, x) for x in (model.fixed, model.growing, held["edges"])]

    assert resumed(script, 3) == script(dir="unbroken")
    assert command("export", "run").returncode == 0
    assert onward.load("run-model.safetensors")["fixed.indices"].tolist() == [[3, 1, 3]]


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_each_of_torchs_layouts_is_restored_in_place(torch_kit, layout):
    torch = torch_kit.lib
    options = {"layout": getattr(torch, f"sparse_{layout}")}
    options |= {"blocksize": (2, 2)} if layout[0] == "b" else {}
    saved, live = torch.eye(4).to_sparse(**options), torch.ones(4, 4).to_sparse(**options)
    with onward.start(dir="run") as run:
        run.track(matrix=saved)
        for _ in run.steps(steps=1):
            pass
    onward.open_run("run").load(matrix=live)
    assert (live.layout, live.to_dense().tolist()) == (saved.layout, torch.eye(4).tolist())


def test_a_file_with_an_index_out_of_range_is_refused(kit, tmp_path):
    tree, tensors = flatten({"x": sparse(kit, [1], [1.0])}, "state")
    tensors["x.indices"] = kit.tensor([[5]])
    TensorFile.of_flat(tree, tensors).write(tmp_path / "bad.safetensors")
    with pytest.raises(OnwardError, match="sparse tensor is not valid"):
        onward.load("bad.safetensors")


@pytest.mark.parametrize("name", FLOAT8)
def test_every_float8_value_is_resumed_to_the_same_bits(torch_kit, name):
    torch = torch_kit.lib
    if not hasattr(torch, f"float8_{name}"):
        pytest.skip("this torch lacks the type")

    def script(**settings):
        with onward.start(**settings) as run:
            model, bits = torch.nn.Module(), torch.arange(256).to(torch.uint8)
            model.register_buffer("scales", bits.view(getattr(torch, f"float8_{name}")))
            run.track(model=model)
            for _ in run.steps(steps=4):
                bits += 1
        return bits.tolist()

    assert resumed(script, 2) == [(n + 4) % 256 for n in range(256)]
    loaded = onward.load("run/checkpoints/step-00000004/model.safetensors")
    assert loaded["scales"].dtype == getattr(torch, f"float8_{name}")
