"""Which GPU a rank takes."""

import os

from onward.errors import OnwardError


def gpu_number(wanted: str | None, local_rank: int, visible: int) -> int:
    """The number of this rank's GPU. With `wanted="2,3"`, local rank 1 takes GPU 3.

    Args:
        wanted: The `device` setting. None and "gpu" mean all the visible GPUs.
        local_rank: The rank's number on its machine.
        visible: How many GPUs the framework sees.
    """
    if wanted in (None, "gpu"):
        # A scheduler may show each rank only its own GPU. torchrun, which sets this variable,
        # shows every GPU to every rank.
        if visible == 1 and "LOCAL_WORLD_SIZE" not in os.environ:
            return 0
        numbers = list(range(visible))
    else:
        numbers = [int(number) for number in str(wanted).split(",")]
    if local_rank >= len(numbers) or max(numbers) >= visible:
        raise OnwardError(
            f"Local rank {local_rank} has no GPU: `device` is {wanted or 'not set'}, and {visible} "
            "are visible. Use fewer ranks, or set `device` to other GPU numbers or to cpu."
        )
    return numbers[local_rank]
