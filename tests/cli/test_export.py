"""`onward export`."""

import json
from pathlib import Path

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


def test_an_adapter_is_exported_under_the_keys_and_file_names_that_peft_loads(torch_kit):
    """The model is built as PEFT builds one."""
    nn = torch_kit.nn
    layer = nn.ModuleDict({"base_layer": nn.Linear(2, 2).requires_grad_(False)})
    layer["lora_A"] = nn.ModuleDict({"mine": nn.Linear(2, 1, bias=False)})
    layer["modules_to_save"] = nn.ModuleDict({"mine": nn.Linear(2, 1, bias=False)})
    model = nn.ModuleDict({"base_model": nn.ModuleDict({"model": layer})})
    model.register_buffer("mask", torch_kit.lib.ones(2))
    config = {"peft_type": "LORA", "target_modules": {"b", "a"}}
    model.peft_config = {"mine": type("LoraConfig", (), {"to_dict": lambda _: config})()}
    with onward.start(dir="run") as run:
        run.track(model=model)
        for _ in run.steps(steps=1):
            pass
    assert command("export", "run", "--trained", "-o", "adapter").returncode == 0
    keys = sorted(onward.load("adapter/adapter_model.safetensors"))
    assert keys == ["base_model.model.lora_A.weight", "base_model.model.weight"]
    stored = json.loads(Path("adapter/adapter_config.json").read_text())
    assert stored == {"peft_type": "LORA", "target_modules": ["a", "b"], "inference_mode": True}
