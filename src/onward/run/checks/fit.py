"""`Fit`: noticing that a checkpoint would be incomplete, or would not load into the script."""

from collections.abc import Iterator
from typing import Any

from onward import backends
from onward.checkpoints.kinds import kind_of
from onward.checkpoints.tracked_state import TrackedState
from onward.errors import listed
from onward.run.checks.findings import Findings

_ADVICE = "End the loop, make the change, and go on with a second `run.steps`."
_FOR_CONTAINER = "Put an object like that into it before `run.track`."


class Fit:
    """A resume builds the objects as they were when the loop began, and then loads into them."""

    def __init__(self, tracked: TrackedState, findings: Findings) -> None:
        self._tracked, self._findings = tracked, findings
        self._at_loop_start: dict[str, set[str]] = {}

    def begin_loop(self) -> None:
        objects = self._tracked.objects
        self._at_loop_start = {name: set(_parts(name, each.obj)) for name, each in objects.items()}

    def look(self, ignored: list[Any], *, is_early: bool) -> None:
        for name, message in self._tracked.unstorable().items():
            self._findings.notice("unstorable", name, f"{message} Checkpoints have None there.")
        for name, before in self._at_loop_start.items():
            obj = self._tracked.objects[name].obj
            if (new := sorted(set(_parts(name, obj)) - before)) and not any(
                obj is x for x in ignored
            ):
                # Later on the resume is left to tell, since the script may rebuild the object.
                advice = _ADVICE if self._tracked.objects[name].kind == "model" else _FOR_CONTAINER
                self._findings.notice(
                    "fit",
                    name,
                    f"`{name}` has changed its structure in the loop: it now has {listed(new, 3)}. "
                    "A resume builds it as it was when the loop began, and could not load it. "
                    f"{advice} If the script rebuilds it from tracked state, "
                    f"add `run.ignore({name})`.",
                    stops=is_early,
                )


def _parts(path: str, obj: Any, depth: int = 8) -> Iterator[str]:
    """What must already be there for a load: each object with state, and a model's parameters."""
    if (kind := kind_of(obj)) == "model":
        parameters = backends.owner_of_model(obj, "track").training.parameters(obj)
        yield from (f"{path}.{key} of shape {tuple(p.shape)}" for key, p in parameters.items())
    elif kind != "values":
        yield f"{path}, a {type(obj).__name__}"
    elif depth and isinstance(obj, dict | list | tuple):
        for key, item in obj.items() if isinstance(obj, dict) else enumerate(obj):
            if type(item) not in (int, float):
                yield from _parts(f"{path}.{key}", item, depth - 1)
