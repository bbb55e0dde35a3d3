"""`onward export`."""

from pathlib import Path

from onward.checkpoints.shards import whole_arrays
from onward.checkpoints.tensor_file import TensorFile
from onward.cli.views.output import refuse_to_overwrite
from onward.errors import OnwardError, listed
from onward.files import replacing
from onward.rundir.reader import RunReader
from onward.rundir.sources import checkpoint_at


def export(source: str, target: Path | None, step: str | None, name: str | None) -> None:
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
        content = TensorFile("", whole_arrays(checkpoint.files_of(checkpoint.saved_as(name, step))))
    target = target or Path(f"{run.name}-{name}.safetensors")
    refuse_to_overwrite(target, ".safetensors")
    framework = "pd" if "paddle" in run.metadata.attempts[-1].environment else "pt"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft:
            content.write(draft, {"format": framework})
    except OSError as error:
        raise OnwardError(f"Cannot write {target}: {error}.") from None
    print(f"Wrote `{name}` of step {checkpoint.step} to {target}.")
