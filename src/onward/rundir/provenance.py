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
    """What earlier attempts had is kept in `code/`, if it differs."""
    (folder / "code").mkdir(exist_ok=True)
    if path.exists() and (old := path.read_text("utf-8", errors="replace")) != text:
        files.write_text(
            folder / "code" / f"{path.stem}.until-attempt-{attempt - 1}{path.suffix}", old
        )
    files.write_text(path, text)


def record_inputs(folder: Path, attempt: int, configs: dict[str, str], secrets: Secrets) -> None:
    """The script, and the text of each config file by its name."""
    for name, text in configs.items():
        _replace(folder / name, text, folder, attempt)
    script = user_code.script()
    if script is not None and not user_code.is_library(str(script)):
        text = secrets.scrub_assignments(script.read_text("utf-8", errors="replace"), source=True)
        _replace(folder / "code" / script.name, text, folder, attempt)


def record_git(folder: Path, attempt: int, secrets: Secrets) -> str | None:
    """Write the uncommitted diff, and give the commit if there is one."""
    commit = _git("rev-parse", "--verify", "HEAD")
    if diff := commit and _git("diff", "HEAD", "--no-color", "--no-ext-diff", "--no-textconv"):
        kept, size = [], 0
        for section in sorted(re.split(r"(?m)^(?=diff --git )", diff), key=len):
            title = section.partition("\n")[0]
            if (size := size + len(section)) > _LARGEST_DIFF:
                section = f"# Left out for its size: {title}\n"
            # A config's old lines may hold secrets that the run never saw.
            is_config = title.lower().endswith((*SUFFIXES, ".env"))
            kept.append(secrets.scrub_assignments(section, source=not is_config))
        files.write_text(folder / "code" / f"attempt-{attempt}.diff", "".join(kept))
    return commit and commit.strip()
