"""Recording the code that an attempt ran: the script, the git commit and the uncommitted diff."""

import re
import subprocess
from pathlib import Path

from onward import files, user_code
from onward.config.read import SUFFIXES
from onward.config.secrets import Secrets

_GIT_SECONDS = 20
_LARGEST_DIFF = 4 << 20


def _git(*arguments: str) -> str | None:
    """The output of a git command, or None if git is missing, fails or takes too long."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=user_code.project_root(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")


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


def record_git(folder: Path, attempt: int, secrets: Secrets) -> str | None:
    """Write the uncommitted diff to `code/`, and return the commit. None outside a repository."""
    commit = _git("rev-parse", "--verify", "HEAD")
    if diff := commit and _git("diff", "HEAD", "--no-color", "--no-ext-diff", "--no-textconv"):
        kept, size = [], 0
        # The smallest files' sections come first, so that the size limit drops the largest.
        for section in sorted(re.split(r"(?m)^(?=diff --git )", diff), key=len):
            title = section.partition("\n")[0]
            if (size := size + len(section)) > _LARGEST_DIFF:
                section = f"# Left out for its size: {title}\n"
            # The removed lines of a config may hold secrets that the run never loaded.
            is_config = title.lower().endswith((*SUFFIXES, ".env"))
            kept.append(secrets.scrub_assignments(section, source=not is_config))
        files.write_text(folder / "code" / f"attempt-{attempt}.diff", "".join(kept))
    return commit and commit.strip()
