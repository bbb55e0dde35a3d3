"""`Finding`: something that one of a run's checks has noticed. `run.json` stores them."""

import msgspec


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: str  # Which check found it, such as "untracked".
    subject: str  # What it is about, such as a variable's name.
    step: int
    message: str  # What was found, and what to do about it.
    # Whether the run stops for it: at once in its first steps, and otherwise at the next resume.
    stops: bool = True
    accepted: bool = False  # Whether the user has resumed the run in spite of it.

    @property
    def key(self) -> tuple[str, str]:
        """A run records each finding once, by this key."""
        return self.kind, self.subject
