"""`Findings`: what the checks have noticed, and whether the run stops for it."""

import logging
from collections.abc import Callable, Iterable

import msgspec

from onward.config.settings import spelt
from onward.dist import world
from onward.errors import OnwardError
from onward.run.attempt import Attempt
from onward.rundir.finding import Finding

logger = logging.getLogger("onward")


class Findings:
    """A rank notices a finding alone. It is recorded once the ranks have exchanged it."""

    def __init__(
        self,
        attempt: Attempt,
        known: Iterable[Finding],
        current_step: Callable[[], int],
        scrub: Callable[[str], str],
        first_format: int,
    ) -> None:
        self._can_stop = first_format >= 2  # A run that an earlier release began must go on.
        self._attempt, self._current_step, self._scrub = attempt, current_step, scrub
        self._known = {finding.key: finding for finding in known}
        self._noticed: dict[tuple[str, str], Finding] = {}

    def notice(self, kind: str, subject: str, message: str, *, stops: bool = True) -> None:
        """Any rank and any thread may call, as often as it likes."""
        if (kind, subject) not in self._known and (kind, subject) not in self._noticed:
            texts = self._scrub(subject), self._current_step(), self._scrub(message)
            self._noticed[kind, subject] = Finding(kind, *texts, stops and self._can_stop)

    def take_noticed(self) -> list[Finding]:
        """What this rank has noticed since the last exchange."""
        noticed, self._noticed = self._noticed, {}
        return list(noticed.values())

    def record(self, findings: Iterable[Finding], *, may_stop: bool) -> OnwardError | None:
        """Store all ranks' findings. Return the error to raise, if they stop the run now."""
        new = [each for each in findings if self._known.setdefault(each.key, each) is each]
        if not new:
            return None
        self._attempt.record_findings(self._known.values())
        stopping = [each for each in new if each.stops and may_stop]
        for finding in new if world.is_main() else ():
            if finding not in stopping:
                logger.warning("Step %d: %s", finding.step, finding.message)
        return OnwardError("\n".join(each.message for each in stopping)) if stopping else None

    def has(self, kind: str) -> bool:
        return any(known == kind for known, _ in self._known)

    def is_accepted(self, kind: str, subject: str) -> bool:
        return (finding := self._known.get((kind, subject))) is not None and finding.accepted

    def accept_all(self) -> None:
        """The user has asked to resume, whatever was found."""
        if not all(finding.accepted for finding in self._known.values()):
            replace = msgspec.structs.replace
            self._known = {key: replace(each, accepted=True) for key, each in self._known.items()}
            self._attempt.record_findings(self._known.values())

    def record_of_resume(
        self, kind: str, subject: str, message: str, *, is_logged: bool = True
    ) -> None:
        """Store a difference from an earlier attempt, in place of one that was found before."""
        finding = Finding(kind, subject, self._current_step(), message, stops=False)
        self._known[finding.key] = finding
        self._attempt.record_findings(self._known.values())
        if is_logged and world.is_main():
            logger.warning("%s", message)

    def refusal_of_resume(self) -> OnwardError | None:
        """The error for the findings that an earlier attempt has only recorded."""
        if found := [each for each in self._known.values() if each.stops and not each.accepted]:
            return OnwardError(
                "An earlier attempt found that this run would not go on as an unbroken one does:\n"
                + "".join(f"  Step {each.step}: {each.message}\n" for each in found)
                + f"Add {spelt('resume')} to go on from the checkpoint in spite of that, "
                f"or {spelt('fresh')} to start again."
            )
        return None
