"""`Copies`: untracked copies of a model's weights, which a resume would make from other weights."""

import dataclasses
from collections.abc import Hashable
from types import CodeType

from onward import user_code
from onward.checkpoints.kinds import weights_of
from onward.run.checks import sampling, variables
from onward.run.checks.findings import Findings
from onward.run.checks.survey import Survey, Untracked
from onward.run.checks.variables import last_word

_COPYING = frozenset(("deepcopy", "clone", "state_dict", "AveragedModel"))
_COMPARED = 8  # Of a copy's tensors.


@dataclasses.dataclass(frozen=True)
class _History:
    """The values that one variable has had in this loop."""

    signature: Hashable = None
    has_changed: bool = False
    has_lasted: bool = False  # A copy that is made anew in each step is no state.


def _copies(survey: Survey) -> list[Untracked]:
    return [each for each in survey.untracked if each.kind in ("model", "weights")]


class Copies:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        # The copies that there were when a model was first tracked, until the first loop begins.
        self._at_track: set[tuple[int, Hashable]] | None = None
        self._places: dict[CodeType, int] = {}  # Where the script's frames stood then.
        self._histories: dict[str, _History] = {}

    def note_tracked(self, survey: Survey) -> None:
        if not self._places and survey.coverage.models:
            self._at_track = {(id(each.value), survey.signature(each)) for each in _copies(survey)}
            self._places = {frame.f_code: frame.f_lasti for frame in user_code.frames()}

    def begin_loop(self, survey: Survey, *, is_resumed: bool) -> None:
        """Notice a copy that was made between `track` and the first loop.

        In a new run, equal weights may also come from one file, so the code must look like a copy.
        """
        self._histories = {name: _History() for name, value in survey.variables if value is None}
        self._histories |= {each.name: _History(survey.signature(each)) for each in _copies(survey)}
        before, self._at_track = self._at_track, None
        if before is None or not (is_resumed or _COPYING & variables.names_since(self._places)):
            return
        for copy in _copies(survey):
            is_new = (id(copy.value), self._histories[copy.name].signature) not in before
            is_refilled = survey.code.passes_to(copy.name, "load_state_dict", "set_state_dict")
            if is_new and not is_refilled and _has_trained_weights(copy, survey):
                self._findings.notice("untracked", copy.name, _made_after_track(copy.name))

    def look(self, survey: Survey, *, is_first: bool) -> None:
        """Notice a variable from before the loop that is bound to a new copy now and then.

        A change in the loop's first step may be a lazy layer's, and does not count.
        """
        for copy in _copies(survey):
            if (before := self._histories.get(copy.name)) is None:
                continue
            signature = survey.signature(copy)
            is_same = signature == before.signature
            has_changed = before.has_changed or not (
                is_same or is_first or before.signature is None
            )
            has_lasted = before.has_lasted or (is_same and not is_first)
            self._histories[copy.name] = _History(signature, has_changed, has_lasted)
            if has_changed and has_lasted:
                self._findings.notice("untracked", copy.name, _replaced_in_loop(copy.name))


def _has_trained_weights(copy: Untracked, survey: Survey) -> bool:
    """Matrices are compared, since vectors often begin as zeros or ones."""
    matrices = [x for x in survey.tensors_of(copy) if len(x.shape) > 1]
    sampled = sampling.spread(matrices, _COMPARED)
    shapes = {tuple(x.shape) for x in sampled}
    trained = (p for optimizer in survey.coverage.optimizers for p in weights_of(optimizer))
    digests = {sampling.tensor_digest(p) for p in trained if tuple(p.shape) in shapes} - {0}
    return 2 * sum(sampling.tensor_digest(x) in digests for x in sampled) > len(sampled)


def _made_after_track(name: str) -> str:
    return (
        f"`{name}` is a copy of the weights that is made after `run.track`, so on a resume it is a "
        f"copy of the checkpoint's weights. Make it before `run.track`, or add "
        f"`run.track({last_word(name)}={name})`. If it does not affect the result, add "
        f"`run.ignore({name})`."
    )


def _replaced_in_loop(name: str) -> str:
    return (
        f"`{name}` is a copy of the weights that the loop replaces now and then, and it is not "
        "tracked, so a resume would lose it. Make it once before `run.track`, track it, and update "
        f"it in place, as with `load_state_dict`. If it does not affect the result, call "
        f"`run.ignore({name})` whenever it is made."
    )
