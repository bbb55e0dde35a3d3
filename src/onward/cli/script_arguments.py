"""The command line with which a stored run's script is run again, in another folder."""

import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from onward.errors import OnwardError
from onward.rundir import remote
from onward.rundir.metadata import AttemptRecord, continuation
from onward.rundir.reader import RunReader


class ScriptArguments:
    """A script may write files into the run's folder through a key such as `output_dir`.

    Such a key has to name the new folder, or the script would overwrite the stored run's files.
    """

    def __init__(self, run: RunReader) -> None:
        self._run, identity = run, run.metadata.identity
        self._source = run.read(f"code/{os.path.basename(identity.script) or 'none'}").decode(
            errors="replace"
        )
        self._has_own_parser = bool(re.search(r"ArgumentParser|click\.|typer\.", self._source))
        values = {key: json.loads(text) for key, text in identity.config.items()}
        self._keys = [key for key, value in values.items() if self._names_folder(value)]

    def _names_folder(self, value: object) -> bool:
        if not isinstance(value, str) or not value or "\0" in value:
            return False
        run, cwd = self._run, self._run.metadata.attempts[-1].cwd
        path, name = Path(cwd, value).resolve(), re.sub(r"\.old-\d+$", "", run.name)
        if isinstance(run.dir, Path) and not remote.is_mirror(run.dir):
            return path in (run.dir.resolve(), run.dir.resolve().with_name(name))
        return "/" in value and path.name == name

    def _start_of_override(self, key: str) -> str:
        """What stands before the `=` in a word that sets this key."""
        flags = f"--{key}", f"--{key.replace('_', '-')}"
        typed = {word.partition("=")[0] for x in self._run.metadata.attempts for word in x.command}
        for flag in flags:
            if flag in typed or re.search(f"['\"]{re.escape(flag)}['\"]", self._source):
                return flag
        if self._has_own_parser:
            raise OnwardError(
                f"The config's `{key}` names the run's own folder, and the script has no flag "
                f"{flags[0]} to change it. Running it again would overwrite the run's files. Make "
                "the script write to `run.dir`."
            )
        return key

    def folder_in(self, words: Sequence[str]) -> Path | None:
        """The folder that these further arguments give to such a key, if they do."""
        starts = set(map(self._start_of_override, self._keys))
        for word, following in itertools.pairwise([*words, ""]):
            start, equals, value = word.partition("=")
            if start in starts:
                return Path(self._run.metadata.attempts[-1].cwd, value if equals else following)
        return None

    def check(self, words: Sequence[str]) -> None:
        for before, word in zip(["", *words], words, strict=False):
            key, _, value = word.partition("=")
            is_key = key in self._run.metadata.identity.config and not before.startswith("-")
            if self._has_own_parser and is_key and "=" in word:
                flag = self._start_of_override(key)
                raise OnwardError(f"The script has flags of its own. Write `-- {flag} {value}`.")

    def words(self, attempt: AttemptRecord, folder: Path, more: Sequence[str] = ()) -> list[str]:
        """The script and its arguments. The script must find any hidden secrets elsewhere."""
        command = attempt.command
        words = continuation(command[4:] if command[0] == "onward" else command[1:])
        hidden = {at - (word == "???") for at, word in enumerate(words) if "???" in word}
        shown = [word for at, word in enumerate(words) if at not in hidden and "???" not in word]
        return [*shown, *more, *(f"{self._start_of_override(key)}={folder}" for key in self._keys)]
