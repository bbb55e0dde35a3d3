"""What a model's `state_dict` leaves out or cannot load, which is saved in a file of its own.

These extras are the states of torchmetrics metrics, the non-persistent buffers that have changed
since `track`, and the other buffers whose shape or type has changed. A buffer that stays as the
script made it, such as a table of rotary embeddings, takes no room.
"""

import logging
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from onward import backends
from onward.backends.protocol import Training
from onward.checkpoints import shards
from onward.checkpoints.kinds import members
from onward.checkpoints.tensor_file import TensorFile, checksum_of
from onward.checkpoints.tree import flatten
from onward.errors import listed

logger = logging.getLogger("onward")

# Stored keys. A layer is known as "MODEL/LAYER", by its model's number in the tracked object and
# its own name, and a buffer as "MODEL/LAYER/BUFFER".
_BUFFERS, _METRICS, _REMOVED = "buffers", "metrics", "removed"

_UNSTORABLE = "unstorable"  # The signature of a buffer that cannot be stored.
_STALE = object()  # Stands for a buffer's first tensor when the buffer is known to be rebound.


class _Buffer(NamedTuple):
    value: Any  # A tensor or None.
    persistent: bool


class _AtTrack(NamedTuple):
    """A buffer as it was when its model was tracked."""

    signature: Hashable
    tensor: Callable[[], Any]  # A weak reference.


class _Overridden(NamedTuple):
    """What a buffer was before a restore changed it."""

    buffer: _Buffer | None  # None if the layer had no such buffer.
    values: Any  # A copy of its values if the restore wrote into its memory, or else None.


class Extras:
    """The extras of the models in one tracked object."""

    def __init__(self, name: str, obj: Any) -> None:
        self._name, self._obj = name, obj
        self._at_track: dict[str, _AtTrack] = {}
        self._changed: set[str] = set()  # The buffers that are saved from now on.
        self._overridden: dict[str, _Overridden] = {}

    def note_buffers(self) -> None:
        """Remember the buffers as they are at `track`, before anything is restored."""
        self._at_track = {
            key: _AtTrack(_signature(buffer), _reference(buffer.value))
            for key, buffer in self._buffers().items()
        }

    @property
    def has_restored_buffers(self) -> bool:
        return bool(self._overridden)

    def _layers(self) -> Iterator[tuple[str, Any, Training]]:
        for number, model in enumerate(members(self._obj, "model")):
            training = backends.owner_of_model(model, "track").training
            for name, layer in training.layers(model).items():
                yield f"{number}/{name}", layer, training

    def _buffers(self) -> dict[str, _Buffer]:
        return {
            f"{key}/{name}": _Buffer(*buffer)
            for key, layer, training in self._layers()
            for name, buffer in training.buffers_of_layer(layer).items()
            if not shards.is_sharded(buffer[0])  # Shards are saved only by `state_dict`.
        }

    def _metrics(self) -> dict[str, Any]:
        states = {key: training.metric_state(layer) for key, layer, training in self._layers()}
        return {key: state for key, state in states.items() if state}

    def state(self) -> dict[str, Any] | None:
        """What to save, or None if there is nothing. Its tensors are not copies."""
        buffers, saved = self._buffers(), {}
        for key, buffer in buffers.items():
            first = self._at_track.get(key)
            if key in self._changed or first is None or first.signature != _signature(buffer):
                self._changed.add(key)
                is_rebound = first is None or first.tensor() is not buffer.value
                saved[key] = {**buffer._asdict(), "is_rebound": is_rebound}
        removed = [key for key in self._at_track if key not in buffers]
        state = {_BUFFERS: saved, _REMOVED: removed, _METRICS: self._metrics()}
        return state if any(state.values()) else None

    def candidates(self) -> dict[str, Any]:
        """All that `state` might give beyond the `state_dict`, found without reading any tensor."""
        buffers = {
            key: buffer.value
            for key, buffer in self._buffers().items()
            if not buffer.persistent
            if key not in self._at_track or self._at_track[key].signature != _UNSTORABLE
        }
        return {_BUFFERS: buffers, _METRICS: self._metrics()}

    def read(self, record: TensorFile | None, device: Any) -> dict[str, Any]:
        """The state in an extras file, for the two methods that restore."""
        model = next(members(self._obj, "model"), None)
        state = None
        if record is not None and model is not None:
            ops = backends.owner_of_model(model, "track").tensors
            state = record.state(ops, device=self._device() if device is None else device)
        return state or {_BUFFERS: {}, _REMOVED: [], _METRICS: {}}

    def _device(self) -> Any:
        """The accelerator that the models are on, if they are on one."""
        for _, layer, training in self._layers():
            values = (*layer.parameters(), *layer.buffers(), *training.metric_state(layer).values())
            for value in values:
                if (ops := backends.tensors_of(value)) and ops.device(value) is not None:
                    return ops.device(value)
        return None

    def restore_buffers(self, state: dict[str, Any]) -> None:
        """Call this before the `state_dict` is loaded, which needs the buffers' saved shapes."""
        layers, buffers = {key: pair for key, *pair in self._layers()}, self._buffers()
        saved = {**state[_BUFFERS], **dict.fromkeys(state[_REMOVED])}
        self._undo([key for key in self._overridden if key not in saved])
        if absent := [key for key in state[_BUFFERS] if key.rpartition("/")[0] not in layers]:
            logger.warning("`%s` has no layers for the buffers %s.", self._name, listed(absent))
        for key, entry in saved.items():
            layer_key, _, name = key.rpartition("/")
            if layer_key not in layers:
                continue
            (layer, training), live = layers[layer_key], buffers.get(key)
            # A buffer that was written to may have views, so it keeps its memory. One that was
            # rebound must not, since its first tensor may be in use elsewhere.
            if entry and live and not entry["is_rebound"] and _alike(live.value, entry["value"]):
                ops: Any = backends.tensors_of(live.value)
                if key not in self._overridden:
                    self._overridden[key] = _Overridden(live, live.value.detach().clone())
                ops.assign([live.value], [entry["value"]])
                continue
            self._overridden.setdefault(key, _Overridden(live, None))
            if entry:
                training.set_buffer(layer, name, entry["value"], entry["persistent"])
                self._note_tensor(key, _STALE if entry["is_rebound"] else entry["value"])
            elif live:
                training.remove_buffer(layer, name)
        self._changed = set(state[_BUFFERS])

    def undo(self) -> None:
        """Take back all that `restore_buffers` has done."""
        self._undo(list(self._overridden))

    def _undo(self, keys: list[str]) -> None:
        """A resume restores its last checkpoint first, and then those of the earlier loops."""
        layers, buffers = {key: pair for key, *pair in self._layers()}, self._buffers()
        for key in keys:
            (buffer, values), (layer_key, _, name) = self._overridden.pop(key), key.rpartition("/")
            self._changed.discard(key)
            if layer_key not in layers:
                continue
            layer, training = layers[layer_key]
            if buffer is not None:
                if ops := backends.tensors_of(values):
                    ops.assign([buffer.value], [values])
                training.set_buffer(layer, name, *buffer)
                self._note_tensor(key, buffer.value)
            elif key in buffers:
                training.remove_buffer(layer, name)

    def _note_tensor(self, key: str, tensor: Any) -> None:
        """From now on, the buffer counts as rebound unless it is this tensor."""
        if key in self._at_track:
            self._at_track[key] = self._at_track[key]._replace(tensor=_reference(tensor))

    def restore_metrics(self, state: dict[str, Any]) -> None:
        waiting = dict(state[_METRICS])
        for key, layer, training in self._layers():
            if key in waiting and training.metric_state(layer):
                training.load_metric(layer, waiting.pop(key) or {})
        if waiting:
            logger.warning("`%s` has no metrics for the states of %s.", self._name, listed(waiting))


def _reference(tensor: Any) -> Callable[[], Any]:
    return weakref.ref(tensor) if backends.tensors_of(tensor) else lambda: tensor


def _form(tensor: Any) -> Hashable:
    """A tensor's type and shape, and for a sparse one the shape of its entries."""
    if (ops := backends.tensors_of(tensor)) is None:
        return None
    parts = ops.to_parts(tensor)
    return ops.dtype(tensor), tuple(tensor.shape), tuple(parts["values"].shape) if parts else None


def _alike(live: Any, saved: Any) -> bool:
    return live is not None and _form(live) == _form(saved)


def _signature(buffer: _Buffer) -> Hashable:
    """What must stay the same for a buffer to need no place among the extras."""
    refusals: list[str] = []
    flat = flatten(buffer.value, "buffer", refusals)
    if refusals:
        return _UNSTORABLE
    return _form(buffer.value) if buffer.persistent else checksum_of(*flat)
