"""Recording the code that an attempt ran: the script, the git commit and the uncommitted diff."""

import re
import subprocess
from pathlib import Path

from onward.ground import code, files
from onward.ground.config.read import SUFFIXES
from onward.ground.config.secrets import Secrets

_GIT_SECONDS = 20
_LARGEST_DIFF = 4 << 20


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=code.project_root(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")


def record_code(folder: Path, attempt: int, secrets: Secrets) -> str | None:
    """Fill `code/`, and give the git commit if there is one."""
    folder = folder / "code"
    folder.mkdir(exist_ok=True)
    script = code.script()
    if script is not None and not code.is_library(str(script)):
        text, copy = (
            secrets.scrub(script.read_text("utf-8", errors="replace")),
            folder / script.name,
        )
        if copy.exists() and copy.read_text("utf-8") != text:
            copy.rename(folder / f"{script.stem}.until-attempt-{attempt - 1}{script.suffix}")
        files.write_text(copy, text)
    commit = _git("rev-parse", "--verify", "HEAD")
    if diff := commit and _git("diff", "HEAD", "--no-color", "--no-ext-diff", "--no-textconv"):
        kept, size = [], 0
        for section in sorted(re.split(r"(?m)^(?=diff --git )", diff), key=len):
            title = section.partition("\n")[0]
            if (size := size + len(section)) > _LARGEST_DIFF:
                section = f"# Left out for its size: {title}\n"
            # A config's old lines may hold secrets that the run never saw.
            is_config = title.lower().endswith((*SUFFIXES, ".env"))
            kept.append(secrets.scrub_assignments(section) if is_config else secrets.scrub(section))
        files.write_text(folder / f"attempt-{attempt}.diff", "".join(kept))
    return commit and commit.strip()
