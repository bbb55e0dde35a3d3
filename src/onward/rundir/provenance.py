"""Copying the script and the configs that an attempt ran into the run's folder."""

from pathlib import Path

from onward import files, user_code
from onward.config.secrets import Secrets


def _replace(path: Path, text: str, folder: Path, attempt: int) -> None:
    """Write `text` to `path`. If earlier attempts had another text, keep that one in `code/`."""
    (folder / "code").mkdir(exist_ok=True)
    if path.exists() and (old := path.read_text("utf-8", errors="replace")) != text:
        files.write_text(
            folder / "code" / f"{path.stem}.until-attempt-{attempt - 1}{path.suffix}", old
        )
    files.write_text(path, text)


def record_inputs(folder: Path, attempt: int, configs: dict[str, str], secrets: Secrets) -> None:
    """Copy the script and the configs into the run's folder. `configs` maps file names to text."""
    for name, text in configs.items():
        _replace(folder / name, text, folder, attempt)
    script = user_code.script()
    if script is not None and not user_code.is_library(str(script)):
        text = secrets.scrub_assignments(script.read_text("utf-8", errors="replace"), source=True)
        _replace(folder / "code" / script.name, text, folder, attempt)
