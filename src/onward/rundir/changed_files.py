"""`ChangedFiles`: an attempt's git commit, and its diff in `code/attempt-N.diff`.

Only the modules and configs that the process has loaded get a diff. Any other changed file, such as
a shell script with an API key, is listed by name.
"""

import os
import subprocess
from pathlib import Path

from onward import files, user_code
from onward.config import read
from onward.config.secret_patterns import PATTERNS
from onward.config.secrets import Secrets
from onward.config.tree import Section
from onward.errors import ConfigError

_GIT_SECONDS = 20
_LARGEST_DIFF = 4 << 20
_DIFF = ("diff", "HEAD", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames")


def _git(folder: Path, *arguments: str) -> str | None:
    """The output of a git command, or None if git is missing, fails or takes too long."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "--literal-pathspecs", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)


class ChangedFiles:
    """The files that differed from the commit when the attempt began.

    Attributes:
        commit: The hash of `HEAD`, or None outside a repository.
    """

    def __init__(self, folder: Path, attempt: int, secrets: Secrets) -> None:
        self._path, self._secrets = folder / "code" / f"attempt-{attempt}.diff", secrets
        self._project = user_code.project_root()
        found = _git(self._project, "rev-parse", "--show-toplevel", "--verify", "HEAD") or ""
        top, _, commit = found.rstrip("\n").rpartition("\n")
        self._top, self.commit = Path(top), commit or None
        names = self.commit and _git(self._top, *_DIFF, "--name-only", "-z")
        self._without_diff = (names or "").split("\0")[:-1]
        self._diffs: list[str] | None = None  # None until the file is first written.

    def record(self) -> None:
        """Write the file, or add the diffs of what the script has loaded since the last call."""
        if not self._without_diff:
            return
        modules = (self._project / name for name in user_code.own_modules({}))
        loaded = set(map(os.path.realpath, modules)) | read.files_read()
        new = [name for name in self._without_diff if os.path.normpath(self._top / name) in loaded]
        if not new and self._diffs is not None:
            return
        self._without_diff = [name for name in self._without_diff if name not in new]
        self._diffs = [*(self._diffs or ()), *map(self._diff_of, new)]
        names = (f"# Changed, and not loaded by the run: {name!r}\n" for name in self._without_diff)
        files.write_text(self._path, "".join([*names, *self._diffs]))

    def _diff_of(self, name: str) -> str:
        diff = _git(self._top, *_DIFF, "--", name) or ""
        if len(diff) + sum(map(len, self._diffs or ())) > _LARGEST_DIFF:
            return f"# Left out for its size: {name!r}\n"
        is_config = name.lower().endswith(read.SUFFIXES)
        # A hunk may hold some lines of a secret that the run never saw, and not the secret's key.
        try:
            now = (self._top / name).read_text("utf-8", errors="replace")
            for text in (_git(self._top, "show", f"HEAD:{name}") or "", now):
                tree = read.read_text(text, Path(name)) if is_config else Section()
                diff = Secrets(tree, PATTERNS.found_in(text)).scrub(diff)
        except (OSError, ConfigError):
            return f"# Left out, since it could not be searched for secrets: {name!r}\n"
        return self._secrets.scrub_assignments(diff, source=not is_config)
