"""What `run.save()` stores after the last step, such as an average with new norm statistics.

It lies beside the last step's state, and not in its place. A finished script that is run again does
that work again, and must start it from the same state.
"""

from onward.checkpoints.checkpoint import Checkpoint, file_name, final_name
from onward.checkpoints.rank_files import Content
from onward.checkpoints.snapshot import Snapshots
from onward.checkpoints.tracked_state import TrackedState, state_differs


class FinalState:
    """A copy of the objects that differ from the last checkpoint. No other rank needs to call.

    Attributes:
        kinds: The kind of each, by its name.
        files: The content of each, by its file's name.
    """

    def __init__(self, tracked: TrackedState, last: Checkpoint) -> None:
        changed = {name: x for name, x in tracked.objects.items() if state_differs(x, last)}
        snapshots = Snapshots()
        self.kinds = {name: each.kind for name, each in changed.items()}
        self.files: dict[str, Content] = {
            file_name(final_name(name)): snapshots.take(name, *each.flat())
            for name, each in changed.items()
        }
