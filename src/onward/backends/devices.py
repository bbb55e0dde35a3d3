"""Which GPU a rank takes."""

from onward.ground.errors import OnwardError


def gpu_number(wanted: str | None, local_rank: int, visible: int) -> int:
    """`wanted` is the `device` setting, and `visible` is how many GPUs the framework sees."""
    if wanted in (None, "gpu"):
        if visible == 1:  # A scheduler may show each rank only its own GPU.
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
