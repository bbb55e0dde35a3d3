"""Objects of which some ranks hold other parts than others do, and joining those parts by name.

A stage is what the ranks hold that differ only along the data axes and along an object's own
shards: one stage of a pipeline, or one rank's share of a ZeRO optimizer.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onward import backends
from onward.backends.protocol import Array, Tensors
from onward.checkpoints import gradients, hyperparameters, shards
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.kinds import identity_of
from onward.checkpoints.tensor_file import TensorFile, as_flat_bytes
from onward.errors import CheckpointError, listed

Names = list[str | None]


class Wanted(NamedTuple):
    """What a live object is of the whole."""

    names: Names  # Its keys, or the names of its parameters.
    of_others: Collection[str | None] = ()  # Those of all stages.


@dataclasses.dataclass(frozen=True)
class Saved:
    """The files of one object in a checkpoint, for a restore."""

    stages: Sequence[Sequence[TensorFile]]
    names: Sequence[Names] = ()  # Of each stage, if the checkpoint has them.
    wanted: Wanted | None = None
    is_own: bool = False  # Whether the first file is this rank's own, on the same mesh.

    @classmethod
    def whole(cls, checkpoint: Checkpoint, name: str, *, verify: bool = True) -> "Saved":
        files, names = (
            checkpoint.files_by_stage(name, verify=verify),
            checkpoint.stages_of(name).names,
        )
        return cls(list(files.values()), [names[stage] for stage in files])

    @property
    def is_rearranged(self) -> bool:
        """Whether the live object has to pick its entries from those of the stages."""
        is_named = self.wanted and self.names and self.names[0]
        return len(self.stages) > 1 or bool(
            is_named and self.wanted and self.wanted.names != self.names[0]
        )

    def state(self, obj: Any, kind: str, ops: Tensors, *, copy: bool, device: Any = None) -> Any:
        """If it `is_rearranged`, no tensor is copied out of its file yet, whatever `copy` says."""
        if not self.is_rearranged:
            state = shards.state_of(
                self.stages[0], ops, copy=copy, device=device, is_own=self.is_own
            )
        else:
            states = [shards.state_of(files, ops, copy=False) for files in self.stages]
            state = self._joined(states, obj, kind)
        if self.wanted and kind == "model" and isinstance(state, dict):
            elsewhere = {*self.wanted.of_others} - {*self.wanted.names}
            return {key: value for key, value in state.items() if key not in elsewhere}
        return state

    def _joined(self, states: list[Any], obj: Any, kind: str) -> Any:
        if kind == "model":
            return _with_ties_checked(_by_key(states), obj) if states[1:] else states[0]
        names = self.wanted.names if self.wanted else self.names[0]
        is_unknown = not self.wanted and any(each != names for each in self.names)
        if kind != "optimizer" or is_unknown:
            raise CheckpointError(
                "Each stage of the pipeline has saved its own part of this object. Only a model "
                "or a run's optimizer can be put together from those. Use the mesh that saved it."
            )
        return _renumbered(states, self.names, names, [len(g["params"]) for g in obj.param_groups])

    def arrays(self) -> dict[str, tuple[str, Array]]:
        """The type and the whole array of each of a model's tensors. It needs no framework."""
        return _by_key(list(map(shards.whole_arrays, self.stages)))


def _by_key(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Stages may have a key in common if they agree on its value, as with tied embeddings."""
    joined: dict[str, Any] = {}
    for state in states:
        if clashing := [k for k in state if k in joined and not _is_equal(joined[k], state[k])]:
            raise CheckpointError(
                f"Several stages have saved different values under {listed(clashing, 3)}, so they "
                "cannot be put together. Let each stage keep the names that its layers have in the "
                "whole model, as `layers[2:4]` of a `Sequential` or a `ModuleDict` does."
            )
        joined |= state
    return joined


def _with_ties_checked(saved: dict[str, Any], model: Any) -> dict[str, Any]:
    """Weights that are tied in `model` may have been trained apart, in two stages."""
    firsts: dict[Any, str] = {}
    for key, x in backends.owner_of_model(model, "track").training.state(model).items():
        if key in saved and backends.tensors_of(x) and 0 not in shards.local_shard(x).shape:
            first = firsts.setdefault(identity_of(x), key)
            if first != key and not _is_equal(saved[first], saved[key]):
                raise CheckpointError(
                    f"`{first}` and `{key}` are tied in this model, but a pipeline has trained "
                    "them apart, so one would be lost. Untie them, or use the mesh that saved them."
                )
    return saved


def _is_equal(one: Any, other: Any) -> bool:
    def content(value: Any) -> Any:
        value = shards.fitted(value, None) if isinstance(value, shards.ShardedTensor) else value
        value = value[1] if type(value) is tuple else value
        ops = backends.tensors_of(value)
        return as_flat_bytes(np.ascontiguousarray(ops.to_numpy(value))) if ops else repr(value)

    return np.array_equal(content(one), content(other))


def _renumbered(states: list[Any], saved: Sequence[Names], live: Names, counts: list[int]) -> Any:
    """One optimizer's state from those of the stages. `counts` has its groups' sizes."""
    places: dict[Any, tuple[int, int]] = {}
    for stage, names in enumerate(saved):
        for number, name in enumerate(names):
            if name not in places or number in states[stage]["state"]:
                places[name] = stage, number
    if absent := [name for name in live if name is None or name not in places]:
        raise CheckpointError(f"The saved optimizers have no parameter {listed(absent, 3)}.")
    sources, groups, declared, first = [places[name] for name in live], [], [], 0
    for index, count in enumerate(counts):
        state = states[sources[first][0] if count else 0]
        old = state["param_groups"]
        holding = (
            n for n, group in enumerate(old) if count and sources[first][1] in group["params"]
        )
        source = next(holding, min(index, len(old) - 1))
        group = {key: value for key, value in old[source].items() if key != "param_names"}
        groups.append(group | {"params": list(range(first, first + count))})
        declared += state[hyperparameters.KEY]["param_groups"][source : source + 1]
        first += count
    moments = {n: states[stage]["state"].get(old) for n, (stage, old) in enumerate(sources)}
    return {
        **states[0],
        **gradients.renumbered(states, sources),
        "state": {number: each for number, each in moments.items() if each is not None},
        "param_groups": groups,
        hyperparameters.KEY: states[0][hyperparameters.KEY] | {"param_groups": declared},
    }
