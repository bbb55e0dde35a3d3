"""`run.log_image`."""

from pathlib import Path

import numpy as np
import pytest

import onward


def test_pictures_of_each_layout(kit):
    from PIL import Image

    ramp = np.arange(30).reshape(5, 6)
    with onward.start(dir="run") as run:
        run.log_image("../grey", kit.tensor(ramp / 29))
        run.log_image("signed", kit.tensor(np.stack([ramp - 9.0] * 3)))
        run.log_image("last", np.stack([ramp] * 3, -1).astype(np.uint8))
        with pytest.raises(onward.OnwardError, match="has shape"):
            run.log_image("flat", np.ones(3))
    found = {
        path.parent.name: np.array(Image.open(path))
        for path in Path("run/media").glob("*/step-00000000.png")
    }
    scaled = (ramp / 29 * 255).round()
    np.testing.assert_equal(
        [found["_grey"], found["signed"][..., 1], found["last"][..., 2]], [scaled, scaled, ramp]
    )
