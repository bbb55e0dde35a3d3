"""`onward export`."""

import numpy as np
import safetensors.numpy

import onward

import toys
from processes import command


def test_export_writes_the_best_or_the_last_weights_plainly(kit):
    _, last = toys.train(kit, best="min lr")
    for words, name in (([], "run-model.safetensors"), (["--step=last", "-o", "b"], "b")):
        assert command("export", "run", *words).returncode == 0
        onward.open_run("run").load(model=(model := kit.net()), step="last" if words else "best")
        np.testing.assert_equal(safetensors.numpy.load_file(name), kit.weights(model))
    np.testing.assert_equal(kit.weights(model), last)
    for target in ("b", "run/checkpoints/step-00000008/model.safetensors"):
        assert "Choose another -o" in command("export", "run", "-o", target).stderr
    assert "The run has `model`" in command("export", "run", "--model=ema").stderr
