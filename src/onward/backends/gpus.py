"""Which GPU a rank takes."""

import os

from onward.errors import OnwardError


def gpu_number(wanted: str | None, local_rank: int, visible: int) -> int:
    """`wanted` is the `device` setting, and `visible` is how many GPUs the framework sees."""
    if wanted in (None, "gpu"):
        # A scheduler may show each rank only its own GPU. torchrun shows all to all.
        if visible == 1 and "LOCAL_WORLD_SIZE" not in os.environ:
            return 0
        numbers = list(range(visible))
    else:
        numbers = [int(number) for number in str(wanted).split(",")]
    if local_rank >= len(numbers) or max(numbers) >= visible:
        raise OnwardError(
            f"Local rank {local_rank} has no GPU: `device` is {wanted or 'not set'}, and {visible} "
            "are visible. Use fewer ranks, other GPU numbers, or --device cpu."
        )
    return numbers[local_rank]
