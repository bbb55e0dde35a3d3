"""A pass that fails and is tried again leaves no trace."""

import pytest

import onward

import toys


class Flaky(toys.Noisy):
    reads_left = -1

    def __getitem__(self, index):
        Flaky.reads_left -= 1
        if Flaky.reads_left == 0:
            raise OSError("the disk is busy")
        return super().__getitem__(index)


class FlakyStream:
    def __init__(self, kit):
        self.samples = Flaky(kit)

    def __iter__(self):
        return (self.samples[index] for index in range(40))


def train(kit, failure, folder):
    Flaky.reads_left, failures = (30 if failure in ("dataset", "stream") else -1), []
    with onward.start(dir=folder) as run:
        model = run.parallel(kit.net(norm=False))
        run.track(
            model=model, optimizer=(optimizer := kit.optimizer("SGD", model.parameters(), 0.1))
        )
        data = FlakyStream(kit) if "stream" in failure else Flaky(kit)
        for step in run.steps(onward.Loader(data, 8, micro_batch_size=4), steps=6):
            while True:
                try:
                    for number, (x, y) in enumerate(step):
                        step.backward(loss := kit.loss(model, x, y))
                        run.log(
                            loss=loss
                            + 100 * (failure == "script" and step.index == 3 and not failures)
                        )
                        if (failure, step.index, number, failures) == ("script", 3, 1, []):
                            raise OSError("out of memory")
                    break
                except OSError as error:
                    failures.append(error)
            kit.update(optimizer)
    return len(failures), kit.bits(model), onward.open_run(folder).metrics


@pytest.mark.parametrize("failure", ["dataset", "stream", "script"])
def test_a_retry_gives_the_bits_and_the_rows_of_a_run_without_the_failure(kit, failure):
    clean = train(kit, f"no {failure}", "clean")
    assert train(kit, failure, "run") == (1, *clean[1:])
