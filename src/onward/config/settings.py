"""The settings of a run: their meanings, their spellings, and which source wins.

A setting has an entry in each of `SETTINGS`, `StartSettings` and `Settings`.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from onward import active_run
from onward.errors import ConfigError, nearest

DEFAULT_KEEP = 3

Determinism = bool | Literal["strict"]


class Interval(NamedTuple):
    """A number of steps or a length of time. The field that is not used is 0."""

    steps: int = 0
    seconds: float = 0.0


AUTOMATIC = Interval()  # Of checkpoints: the run chooses it.


class BestRule(NamedTuple):
    """Which logged value ranks the checkpoints."""

    mode: str
    name: str


def _flag(value: Any) -> bool:
    text = str(value).lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return text in ("true", "yes", "on", "1")


def _deterministic(value: Any) -> Determinism:
    try:
        return "strict" if str(value).lower() == "strict" else _flag(value)
    except ValueError:
        raise ValueError("true, strict or false") from None


def _whole(least: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        if not re.fullmatch(r"[0-9][0-9_]*", text) or int(text.replace("_", "")) < least:
            raise ValueError(f"a whole number, {least} or more")
        return int(text.replace("_", ""))

    return read


def _interval(value: Any) -> Interval:
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    part = r"(\d+(?:\.\d+)?)\s*([smhd])\s*"
    if re.fullmatch(f"(?:{part})+", text := str(value).lower()):
        seconds = sum(float(count) * units[unit] for count, unit in re.findall(part, text))
        if seconds:
            return Interval(seconds=seconds)
    try:
        return Interval(steps=_whole(1)(value))
    except ValueError:
        raise ValueError("a number of steps, or a duration such as 30s, 10m or 1h30m") from None


def _checkpoint_interval(value: Any) -> Interval:
    return AUTOMATIC if str(value).lower() == "auto" else _interval(value)


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise ValueError("a path")
    if "://" in str(value):
        raise ValueError("a path on a disk; to keep a copy at a URL, use `mirror`")
    return Path(value).expanduser()


def _path_or_url(value: Any) -> Path | str:
    """Return a URL as text, and anything else as a `Path`."""
    return value if isinstance(value, str) and "://" in value else _path(value)


def _mirror(value: Any) -> Path | str | None:
    return None if str(value).lower() in ("false", "off", "none") else _path_or_url(value)


def _duration(value: Any) -> float:
    """Return seconds. A bare number is seconds already, and 0 means no limit."""
    with contextlib.suppress(ValueError):
        if str(value).lower() in ("0", "false", "off", "none"):
            return 0
        return _interval(f"{value}s" if str(value)[-1:].isdigit() else value).seconds
    raise ValueError("a duration such as 30s, 10m or 1h30m")


def _resume(value: Any) -> bool | Path | str:
    try:
        return _flag(value)
    except ValueError:
        return _path_or_url(value)


def _name(value: Any) -> str:
    if not re.fullmatch(r"[^/\\\x00-\x1f]{1,200}", str(value)):
        raise ValueError("a name without slashes; `dir` takes a path")
    return str(value)


def _keys(value: Any) -> tuple[str, ...]:
    keys = value.split(",") if isinstance(value, str) else value
    if not hasattr(keys, "__iter__"):
        raise ValueError("a list of config keys")
    return tuple(str(key).strip() for key in keys)


def _best(value: Any) -> BestRule:
    mode, _, name = str(value).strip().partition(" ")
    if mode not in ("min", "max") or not name.strip():
        raise ValueError('"min NAME" or "max NAME", such as "max test/accuracy"')
    return BestRule(mode, name.strip())


def _device(value: Any) -> str:
    numbers = isinstance(value, list | tuple)
    text = ",".join(map(str, value)) if numbers else str(value).lower().replace(" ", "")
    text = re.sub(r"^(cuda|gpu):", "", text).replace("cuda", "gpu")
    if not re.fullmatch(r"cpu|gpu|mps|\d+(,\d+)*", text):
        raise ValueError("cpu, gpu, or GPU numbers such as 0,1")
    return text


def _framework(value: Any) -> str:
    if value not in ("torch", "paddle", "none"):
        raise ValueError("torch, paddle or none")
    return str(value)


class Setting(NamedTuple):
    """How one setting is read, and how `--help` shows it.

    Attributes:
        read: Converts a value from any source. For a bad value it raises a `ValueError` that says
            what it takes.
        takes: The name of the flag's value. It is in brackets if the value is optional, and empty
            if the flag has none.
        meaning: One line of help, with the default in parentheses.
    """

    read: Callable[[Any], Any]
    takes: str
    meaning: str


SETTINGS = {
    "dir": Setting(_path, "DIR", "the run's folder (runs/NAME-HASH)"),
    "name": Setting(_name, "NAME", "the NAME in runs/NAME-HASH (the config file's stem)"),
    "seed": Setting(_whole(0), "N", "the seed (the config's `seed`, else 0)"),
    "device": Setting(_device, "DEVICE", "cpu, or GPU numbers such as 0,1 (a GPU if there is one)"),
    "resume": Setting(_resume, "[DIR]", "continue in place, accepting and recording changes"),
    "fresh": Setting(_flag, "", "move the old run aside and start again"),
    "weights": Setting(_path_or_url, "PATH", "start from the model weights of a run or a file"),
    "eval_only": Setting(_flag, "", "restore, take no step, and change nothing in the run"),
    "stop_at": Setting(_whole(0), "STEP", "save and exit once this many steps are finished"),
    "time_limit": Setting(_duration, "TIME", "save and exit before this much time has passed"),
    "timeout": Setting(_duration, "TIME", "end the job after this long without progress"),
    "mirror": Setting(_mirror, "URL", "a folder or URL under which the run is copied"),
    "exact": Setting(_flag, "", "the same bits on any number of ranks"),
    "deterministic": Setting(_deterministic, "[MODE]", "kernels: true, strict or false (true)"),
    "checkpoint_every": Setting(
        _checkpoint_interval, "N", "steps, or a duration, between checkpoints (auto)"
    ),
    "keep": Setting(_whole(1), "N", "how many checkpoints to keep, besides the best (3)"),
    "keep_every": Setting(_whole(1), "N", "also keep a checkpoint of every Nth step, for good"),
    "best": Setting(_best, "RULE", 'also keep the best step by a rule: "max test/accuracy"'),
    "log_every": Setting(_interval, "N", "steps, or a duration, between flushes of the log (1s)"),
    "ignore": Setting(_keys, "KEYS", "config keys that do not change the result"),
    "framework": Setting(_framework, "NAME", "torch or paddle, if the script imports both"),
    "tensorboard": Setting(_flag, "", "also write the metrics for TensorBoard"),
    "verbose": Setting(_flag, "", "show debug messages"),
}


class StartSettings(TypedDict, total=False):
    """The keywords of `start`, with the values that each accepts. None means "not given"."""

    dir: str | os.PathLike[str] | None
    name: str | None
    seed: int | None
    device: str | int | Sequence[int] | None
    resume: bool | str | os.PathLike[str] | None
    fresh: bool | None
    weights: str | os.PathLike[str] | None
    eval_only: bool | None
    stop_at: int | None
    time_limit: float | str | None
    timeout: float | str | None
    mirror: str | os.PathLike[str] | Literal[False] | None
    exact: bool | None
    deterministic: Determinism | None
    checkpoint_every: int | str | None
    keep: int | None
    keep_every: int | None
    best: str | None
    log_every: int | str | None
    ignore: str | Iterable[str] | None
    framework: Literal["torch", "paddle", "none"] | None
    tensorboard: bool | None
    verbose: bool | None


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings of a run, after all sources have been checked, converted and combined.

    A stored run remembers `seed`, `exact`, `deterministic`, `keep` and `keep_every`, so None is
    "not given".
    """

    dir: Path | None = None
    name: str | None = None
    seed: int | None = None
    device: str | None = None
    resume: bool | Path | str = False
    fresh: bool = False
    weights: Path | str | None = None
    eval_only: bool = False
    stop_at: int | None = None
    time_limit: float | None = None
    timeout: float | None = None
    mirror: Path | str | None = None
    exact: bool | None = None
    deterministic: Determinism | None = None
    checkpoint_every: Interval = AUTOMATIC
    keep: int | None = None
    keep_every: int | None = None
    best: BestRule | None = None
    log_every: Interval = Interval(seconds=1)  # noqa: RUF009
    ignore: tuple[str, ...] = ()
    framework: str | None = None
    tensorboard: bool = False
    verbose: bool = False


def spelt(name: str, value: object = None) -> str:
    """A setting as the running script can be given it: `--dir x`, `ONWARD_DIR=x` or `dir="x"`."""
    is_switch = value is None and (name == "resume" or not SETTINGS[name].takes)
    match active_run.get().settings_by:
        case "flag":
            return f"--{name.replace('_', '-')}" + ("" if value is None else f" {value}")
        case "variable":
            given = "=1" if is_switch else "" if value is None else f"={value}"
            return f"ONWARD_{name.upper()}{given}"
        case "keyword":
            return f"`{name}={True if is_switch else '' if value is None else repr(str(value))}`"


def read_settings(given: Any, source: str) -> dict[str, Any]:
    """Check and convert the settings from one source. None stands for "not given"."""
    if given is not None and not isinstance(given, Mapping):
        raise ConfigError(f"{source} must be a mapping of settings.")
    values = {}
    for name, value in (given or {}).items():
        if name not in SETTINGS:
            hint = nearest(name, SETTINGS) or f" The settings are: {', '.join(SETTINGS)}."
            raise ConfigError(f"`{name}` in {source} is not a setting.{hint}")
        try:
            if value is not None:
                values[name] = SETTINGS[name].read(value)
        except ValueError as expected:
            shown = "this" if "://" in str(value) else f"`{value}`"  # It may hold credentials.
            raise ConfigError(
                f"`{name}` in {source} cannot be {shown}. It takes {expected}."
            ) from None
    return values


def combine_settings(keywords: Any, section: Any, flags: Any) -> Settings:
    """Combine the sources of settings.

    The config's `onward` section overrides the keywords of `start`, the flags override both, and
    the `ONWARD_*` variables override all.
    """
    variables = {name: os.environ.get(f"ONWARD_{name.upper()}") or None for name in SETTINGS}
    values: dict[str, Any] = {}
    for given, source in (
        (keywords, "the call to `start`"),
        (section, "the config's `onward` section"),
        (flags, "the command line"),
        (variables, "the ONWARD_* variables"),
    ):
        layer = read_settings(given, source)
        if layer.get("fresh") and layer.get("resume"):
            raise ConfigError(f"{source} asks for both `fresh` and `resume`. Choose one.")
        if layer.get("fresh") or layer.get("resume"):
            values.update(fresh=False, resume=False)
        if isinstance(layer.get("resume"), Path):
            values["dir"] = layer["resume"]
        elif isinstance(layer.get("resume"), str):  # A URL, whose parent stays the run's mirror.
            values["mirror"], _, name = layer["resume"].rstrip("/").rpartition("/")
            values["dir"] = Path("runs", name)
        values.update(layer)
    settings = Settings(**values)
    if settings.eval_only and settings.fresh:
        raise ConfigError("`eval_only` changes nothing, so it cannot go with `fresh`. Choose one.")
    return settings
