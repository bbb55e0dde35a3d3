"""Pictures from the loop, as PNG files."""

import io
import math
import re
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from onward import backends
from onward.backends.protocol import Array
from onward.errors import OnwardError
from onward.files import replacing

_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # PNG's, by the number of channels.


def write_image(media: Path, name: str, step: int, image: Any) -> None:
    """Write a tensor, a Pillow image or a Matplotlib figure as `media/NAME/step-N.png`."""
    folder = media / (re.sub(r"[^\w-]+", "_", name) or "_")
    if ops := backends.tensors_of(image):
        array = backends.arrays.from_numpy(ops.to_numpy(image), ops.dtype(image))
        content = _png(_pixels(array, name))
    elif hasattr(image, "savefig") or type(image).__module__.startswith("PIL."):
        (image.savefig if hasattr(image, "savefig") else image.save)(
            file := io.BytesIO(), format="png"
        )
        content = file.getvalue()
    else:
        raise OnwardError(
            f"`{name}` is a {type(image).__name__}. `log_image` takes a tensor, an array, a Pillow "
            "image or a Matplotlib figure."
        )
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / f"step-{step:08d}.png") as draft:
        draft.write_bytes(content)


def _png(pixels: Array) -> bytes:
    """This needs no Pillow, whose absence would show only at a long run's first picture."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBxxx", width, height, 8, _COLOUR_TYPES[channels])
    rows = np.pad(pixels.reshape(height, -1), [(0, 0), (1, 0)])  # A 0 before each: no filter.
    chunks = (b"IHDR", header), (b"IDAT", zlib.compress(rows.tobytes())), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in chunks)


def _pixels(array: Array, name: str) -> Array:
    """One picture as uint8, with a batch laid out in a grid.

    Values from 0 to 1 keep their brightness. If any lie outside, the range is stretched to fit.
    """
    shape = array.shape
    batch: Any = array[None, None] if array.ndim == 2 else array[None] if array.ndim == 3 else array
    if batch.ndim == 4 and batch.shape[1] in (1, 3, 4):
        batch = batch.transpose(0, 2, 3, 1)
    if batch.ndim != 4 or batch.shape[3] not in (1, 3, 4) or not batch.size:
        raise OnwardError(
            f"`{name}` has shape {shape}. A picture is [H, W], [C, H, W] or [H, W, C] with 1, 3 or "
            "4 channels, and a batch is [N, C, H, W]."
        )
    if batch.dtype != np.uint8:
        batch = np.nan_to_num(batch.astype(np.float64), posinf=0, neginf=0)
        low, high = batch.min(), batch.max()
        if low < 0 or high > 1:
            batch = (batch - low) / ((high - low) or 1)
        batch = (batch * 255).round().astype(np.uint8)
    count, height, width, channels = batch.shape
    columns, gap = math.ceil(math.sqrt(count)), int(count > 1)
    rows = -(-count // columns)
    tiles = np.pad(batch, [(0, rows * columns - count), (0, gap), (0, gap), (0, 0)])
    tiles = tiles.reshape(rows, columns, height + gap, width + gap, channels).swapaxes(1, 2)
    grid: Array = tiles.reshape(rows * (height + gap), columns * (width + gap), channels)
    return grid
