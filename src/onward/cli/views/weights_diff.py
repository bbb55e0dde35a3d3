"""How far apart the weights of two runs are, for `onward diff`. It needs no framework."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onward.backends import arrays
from onward.backends.protocol import Array
from onward.checkpoints.stages import Saved
from onward.checkpoints.tensor_file import as_flat_bytes
from onward.errors import OnwardError, listed
from onward.rundir.reader import RunReader
from onward.rundir.sources import checkpoint_at

_PIECE = 1 << 18  # Values that are compared at a time.

Tensors = dict[str, tuple[str, Array]]


def compare(a: RunReader, b: RunReader) -> dict[str, Any]:
    """At the last step of which both have a checkpoint or, if there is none, at each one's last."""
    kept = a.checkpoints, b.checkpoints
    if not all(kept):
        return {"problem": "One of the runs has no checkpoint."}
    common = max({*kept[0]} & {*kept[1]}, default=None)
    steps = [each[-1] if common is None else common for each in kept]
    try:
        with checkpoint_at(a.dir, steps[0]) as one, checkpoint_at(b.dir, steps[1]) as other:
            names = [k for k, kind in one.kinds.items() if kind == other.kinds.get(k) == "model"]
            models = {
                name: _compared(Saved.whole(one, name).arrays(), Saved.whole(other, name).arrays())
                for name in names
            }
    except OnwardError as error:
        return {"problem": str(error)}
    return {"steps": steps, "models": models}


def _compared(a: Tensors, b: Tensors) -> dict[str, Any]:
    alike = [key for key in a if key in b and a[key][1].shape == b[key][1].shape]
    differing = [key for key in alike if not _is_same(a[key], b[key])]
    sizes = {
        key: _sizes(a[key], b[key]) for key in alike if differing and _is_float(a[key], b[key])
    }
    apart, whole = (math.sqrt(sum(each[n] for each in sizes.values())) for n in (1, 2))
    largest = max(sizes, key=lambda key: np.nan_to_num(sizes[key][0], nan=np.inf), default=None)
    return {
        "tensors": len(alike),
        "differing": differing,
        "unmatched": sorted({*a, *b}.difference(alike)),
        "largest": {"name": largest, "difference": sizes[largest][0]} if largest else None,
        "relative": apart / whole if whole else 0.0,  # The norm of the difference, over that of A.
    }


def _is_same(a: tuple[str, Array], b: tuple[str, Array]) -> bool:
    return a[0] == b[0] and np.array_equal(as_flat_bytes(a[1]), as_flat_bytes(b[1]))


def _is_float(*tensors: tuple[str, Array]) -> bool:
    """Counters would outweigh the weights, and NumPy cannot compute with float8."""
    return all("float" in dtype and "float8" not in dtype for dtype, _ in tensors)


def _sizes(a: tuple[str, Array], b: tuple[str, Array]) -> tuple[float, float, float]:
    """The largest difference, and the sums of the squares of the differences and of A's values."""
    largest = apart = whole = 0.0
    for at in range(0, a[1].size, _PIECE):
        x, y = (
            arrays.from_numpy(v.reshape(-1)[at : at + _PIECE], t).astype(float) for t, v in (a, b)
        )
        with np.errstate(invalid="ignore"):
            difference = np.where(x == y, 0, abs(x - y))  # A mask has infinities in both.
        x = x[np.isfinite(x)]
        largest = float(np.maximum(largest, difference.max()))
        apart, whole = apart + float(difference @ difference), whole + float(x @ x)
    return largest, apart, whole


def described(found: dict[str, Any]) -> Iterator[str]:
    if "problem" in found:
        yield f"The weights are not compared. {found['problem']}"
        return
    first, second = found["steps"]
    when = f"At step {first}" if first == second else f"At steps {first} and {second}"
    for name, model in found["models"].items():
        if model["differing"]:
            counts = (
                f"{len(model['differing'])} of the {model['tensors']} tensors of `{name}` differ"
            )
            largest = model["largest"]
            yield f"{when}, {counts}" + (
                f": by {model['relative']:.2g} of their norm, and most in `{largest['name']}`, by "
                f"{largest['difference']:.2g}."
                if largest
                else "."
            )
        elif model["tensors"]:
            yield f"{when}, the weights of `{name}` have the same bits."
        if model["unmatched"]:
            yield f"Only one `{name}` has, or has in that shape, {listed(model['unmatched'], 3)}."
