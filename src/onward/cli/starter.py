"""`onward new`: write a starter project."""

import shlex
from importlib import resources
from pathlib import Path

from onward import backends
from onward.errors import OnwardError, listed


def write_starter(folder: Path, framework: str) -> None:
    sources = {"train.py": f"{framework}_train.py", "config.yaml": "config.yaml"}
    if taken := [name for name in sources if (folder / name).exists()]:
        raise OnwardError(f"{folder} already has {listed(taken)}. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, source in sources.items():
            (folder / name).write_bytes(
                (resources.files(__package__) / "starters" / source).read_bytes()
            )
    except OSError as error:
        raise OnwardError(f"Cannot write to {folder}: {error.strerror}.") from None
    packages = {framework: framework.replace("paddle", "paddlepaddle"), "sklearn": "scikit-learn"}
    missing = [package for module, package in packages.items() if not backends.installed(module)]
    print(f"Wrote {folder / 'train.py'} and {folder / 'config.yaml'}. Next:")
    if missing:
        print(f"  pip install {' '.join(missing)}")
    print(f"  cd {shlex.quote(str(folder))} && python train.py")
