"""`InitialWeights`: the models of a run that has no checkpoint, up to its first step."""

from onward import backends
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tracked import Tracked
from onward.checkpoints.tracked_state import weights_in
from onward.checkpoints.weights import Weights
from onward.errors import OnwardError


class InitialWeights:
    def __init__(self, source: Weights | None) -> None:
        """`source` holds the weights that the `weights` setting names, if it is set."""
        self._source = source
        self._checksums: dict[str, str] = {}  # Of each object's weights when it was tracked.

    def give_to(self, tracked: Tracked) -> None:
        """Load the source's weights into a newly tracked model, and remember what it then has."""
        if self._source is not None and tracked.kind == "model":
            backend = backends.owner_of_model(tracked.obj, "track")
            self._source.give(tracked.name, tracked.obj, backend)
        self._checksums[tracked.name] = weights_in(tracked).checksum

    def check_source_was_used(self) -> None:
        if self._source is not None and not self._source.used:
            raise OnwardError(
                f"No model took the weights in {self._source.path}. "
                "Track one (a Module or a Layer) before the loop."
            )

    def check_unchanged(self, name: str, weights: TensorFile) -> None:
        if self._checksums.get(name, weights.checksum) != weights.checksum:
            raise OnwardError(
                f"The weights of `{name}` changed between `track` and the first step. On a "
                "resume, that code would overwrite the checkpoint's weights. "
                "Initialise and load them before `track`."
            )
