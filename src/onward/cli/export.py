"""`onward export`."""

import json
from pathlib import Path
from typing import Any

from onward import files
from onward.checkpoints import adapters
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.stages import Saved
from onward.checkpoints.tensor_file import TensorFile
from onward.cli.views.output import refuse_to_overwrite
from onward.errors import OnwardError, listed
from onward.rundir.reader import RunReader
from onward.rundir.sources import checkpoint_at

_PEFT_WEIGHTS, _PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"


def export(
    source: str, target: Path | None, step: str | None, name: str | None, trained: bool
) -> None:
    run = RunReader(source)
    with checkpoint_at(run.dir, int(step) if step and step.isdecimal() else step) as checkpoint:
        models = [each for each, kind in checkpoint.result_kinds.items() if kind == "model"]
        name = name or (models[0] if len(models) == 1 else "model")
        if name not in models:
            raise OnwardError(
                f"The run has {listed(models)}. Choose one with --model."
                if models
                else "The run tracks no model."
            )
        tensors = Saved.whole(checkpoint, checkpoint.saved_as(name, step)).arrays()
    tensors, config = _only_trained(run, checkpoint, name, tensors) if trained else (tensors, None)
    target = target or Path(f"{run.name}-{name}{'' if config else '.safetensors'}")
    if config and target.suffix != ".safetensors":
        target /= _PEFT_WEIGHTS
    refuse_to_overwrite(target, ".safetensors")
    framework = "pd" if "paddle" in run.metadata.attempts[-1].environment else "pt"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(target) as draft:
            TensorFile("", tensors).write(draft, {"format": framework})
        if config and target.name == _PEFT_WEIGHTS:
            files.write_text(target.with_name(_PEFT_CONFIG), json.dumps(config, indent=2) + "\n")
    except OSError as error:
        raise OnwardError(f"Cannot write {target}: {error}.") from None
    what = f"{len(tensors)} tensors of `{name}`" if trained else f"`{name}`"
    print(f"Wrote {what} of step {checkpoint.step} to {target}.")


def _only_trained(
    run: RunReader, checkpoint: Checkpoint, name: str, tensors: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The tensors without the frozen parameters and, for a PEFT model, its adapter's config."""
    manifest = checkpoint.manifest
    of_earlier_loops = filter(None, (run.manifest(loop.start) for loop in manifest.loops[1:]))
    frozen = adapters.frozen_throughout(name, [manifest, *of_earlier_loops])
    # Tied weights are one array, which is frozen under only one of its keys.
    memory = {tensors[key][1].ctypes.data for key in frozen & tensors.keys()}
    tensors = {key: x for key, x in tensors.items() if x[1].ctypes.data not in memory}
    if not (configs := (manifest.adapters or {}).get(name)):
        return tensors, None
    parameters = set(manifest.finite_weights.get(name, ())) & tensors.keys()
    active = [each for each in configs if any(f".{each}." in f"{key}." for key in parameters)]
    if len(active) != 1 or "num_virtual_tokens" in configs[active[0]]:
        raise OnwardError(
            f"`{name}` has trained several adapters, or one that learns a prompt. Load it with "
            "`onward.open_run(RUN).load(model=model)`, and call `model.save_pretrained`."
        )
    config = configs[active[0]] | {"inference_mode": True}
    return adapters.in_form_of_peft(tensors, parameters, active[0]), config
