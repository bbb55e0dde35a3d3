"""`Step`: one step of the loop, as the script sees it."""

from collections.abc import Callable, Iterator
from typing import Any

from onward.errors import OnwardError
from onward.run.micro_batches import MicroBatches


class Step:
    """One step of `run.steps`. Iterate it for this rank's micro-batches.

    A step can be iterated again, as a GAN does. Each pass gives the same micro-batches, and new
    random draws.

    Attributes:
        index: The number of the step. It counts from 0, through all the loops of the run.

    Examples:
        >>> import onward, torch
        >>> with onward.start(dir="example", framework="torch", device="cpu") as run:
        ...     model = run.parallel(torch.nn.Linear(1, 1, bias=False))
        ...     run.track(model=model)
        ...     inputs = torch.tensor([[1.0], [2.0], [3.0], [6.0]])
        ...     for step in run.steps(onward.Loader(inputs, 4, micro_batch_size=3), steps=1):
        ...         for x in step:
        ...             step.backward(model(x).mean())
        >>> round(model.weight.grad.item(), 5)  # The mean of all four inputs.
        3.0
    """

    def __init__(self, micro_batches: MicroBatches) -> None:
        self.index = micro_batches.index
        self._micro_batches = micro_batches

    def __iter__(self) -> Iterator[Any]:
        """Yield this rank's micro-batches, on `run.device`. Every rank must take all of its own."""
        return self._micro_batches.one_pass()

    @property
    def epoch(self) -> int:
        """The number of the epoch, from 0."""
        return self._micro_batches.feed.epoch_of(self.index)

    @property
    def ends_epoch(self) -> bool:
        """Whether this is the last step of its epoch."""
        return self._micro_batches.feed.epoch_of(self.index + 1) > self.epoch

    def every(self, n: int) -> bool:
        """Say whether something that happens every `n` steps is due.

        Args:
            n: The interval in steps, 1 or more.

        Returns:
            True on the steps with index `n - 1`, `2 * n - 1` and so on, and on the loop's last.
        """
        if not n >= 1:
            raise OnwardError(f"`every({n})` needs a number of steps, 1 or more.")
        return (self.index + 1) % n == 0 or self.index + 1 == self._micro_batches.feed.plan.total

    def backward(self, loss: Any, over: Any = None) -> None:
        """Add this micro-batch's part to the gradient of the whole global batch.

        The gradient is complete, on every rank, once the loop over the micro-batches has ended.
        All ranks must call this equally often in their last micro-batch.

        Args:
            loss: The mean over the micro-batch's samples or, with `over`, a sum.
            over: The count to divide a summed loss by, such as the number of tokens in the whole
                batch. `sum` gives it. If it is 0, so is the gradient.

        Raises:
            OnwardError: It is called outside `for batch in step`.
        """
        self._micro_batches.backward(loss, over)

    def sum(self, fn: Callable[[Any], Any]) -> float:
        """Add up a count over the micro-batches of all ranks. All ranks must call.

        Args:
            fn: Gives one number for a micro-batch. It gets each micro-batch on the host, so that
                nothing waits for the device.

        Returns:
            The total, which is the same on every rank.
        """
        return self._micro_batches.sum(fn)
