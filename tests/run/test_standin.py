"""Whole scripts on the stand-in device of `support/standin.py`. `test_gpu.py` needs a real one."""

import signal
from pathlib import Path

import pytest

import onward

import toys
from processes import launch

pytest.importorskip("torch")


def toy_on_device(kit, **options):
    import standin

    result, _ = toys.train(kit, **options)
    assert not standin.faults, standin.faults
    assert standin.waits
    return result


@pytest.mark.parametrize("exact", [False, True])
def test_a_crash_and_its_resume_give_the_unbroken_bits(exact):
    options = {"exact": exact, "micro_batch_size": 5, "checkpoint_every": 3, "log_every": 1}
    unbroken = launch(toy_on_device, dir="unbroken", **options)
    crashed = launch(toy_on_device, kill_at=5, **options).wait()
    assert crashed.statuses == [-signal.SIGKILL], crashed.output
    resumed = launch(toy_on_device, workers=1, **options)
    assert resumed.results() == unbroken.results()
    assert "Steps 4 to 5 repeated the last attempt bit for bit." in resumed.output


def test_exact_gives_the_bits_of_one_rank_on_three_and_then_two():
    options = {"exact": True, "micro_batch_size": 3, "epochs": 1}
    unbroken = launch(toy_on_device, dir="unbroken", **options)
    paused = launch(toy_on_device, 3, stop_at=2, **options).wait()
    assert paused.statuses == [75] * 3, paused.output
    assert launch(toy_on_device, 2, **options).results() == unbroken.results() * 2


def everything(kit, fused=True, fault=None, kill_at=None, **settings):
    """Gives the bits, and the waits for the device in each step, its sync point included."""
    import copy

    import standin
    import torch

    from onward.backends.torch import tensors

    if fault == "generator":
        tensors.use_generator_of = lambda device: None
    if fault == "scalar":
        tensors.scalar = lambda x: x.item()
    if fault == "move":
        tensors.move = lambda x, device: x.to(device) if x.is_floating_point() else x
    if fault == "numpy":
        tensors.to_numpy = lambda x: x.numpy(force=True)
    if fault == "synchronize":
        torch.standin.current_stream = lambda _: type("Stream", (), {"synchronize": list})
    settings = {"dir": "run", "log_every": 4, "checkpoint_every": 8, **settings}
    with onward.start(best="max test/accuracy", **settings) as run:
        model, meter, waits = run.parallel(kit.net()), onward.Meter(), {}
        ema = copy.deepcopy(model).requires_grad_(False)
        lr = torch.tensor(0.01, device=run.device) if fused else 0.01
        optimizer = torch.optim.AdamW(onward.decay_groups(model, 0.1), lr, fused=fused)
        # Without a fused optimizer, the scaler itself waits for the device in each step.
        scaler = torch.amp.GradScaler(run.device.type, growth_interval=3, enabled=fused)
        state = {"centre": torch.zeros(3, device=run.device), "last": None, "host": torch.zeros(1)}
        run.track(
            model=model, ema=ema, optimizer=optimizer, scaler=scaler, meter=meter, state=state
        )
        loader = onward.Loader(toys.Noisy(kit), 12, micro_batch_size=5)
        test = onward.Loader(tuple(kit.tensor(x).to(run.device) for x in toys.arrays(7)), 4)
        schedule = onward.warmup_cosine(0.01, steps=16, warmup=2, start=0.001)
        for step in run.steps(loader, steps=16):
            standin.waits = waits[step.index + 1] = []
            if step.index == kill_at:
                toys.wait_for_writer()
                os.kill(os.getpid(), signal.SIGKILL)  # noqa: F821
            for x, y in step:
                padded = onward.pad([x[0, :2], x[1]])
                logits = model(x + padded.values.masked_fill(padded.is_padding, 1).mean())
                loss = torch.nn.functional.cross_entropy(logits - state["centre"], y)
                step.backward(scaler.scale(loss))
                run.log(loss=loss, accuracy=onward.accuracy(logits, y), weight=(y >= 0).sum())
                meter.update(loss, (y > 0).sum())
            onward.set_lr(optimizer, schedule(step.index))
            scaler.unscale_(optimizer)
            run.log(norm=torch.nn.utils.clip_grad_norm_(model.parameters(), 1))
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad(set_to_none=fused)
            with torch.no_grad():
                torch._foreach_lerp_(list(ema.parameters()), list(model.parameters()), 0.1)
                state["centre"].lerp_(logits.mean(0), 0.1)
                state["last"] = logits.detach() + 0
                state["host"] += 1
            untracked = loss.detach()  # noqa: F841  The run's checks read it.
            run.log(draw=torch.rand((), device=run.device))
            if step.every(8):
                with run.evaluate("test", test) as evaluation:
                    for x, y in evaluation:
                        evaluation.log(accuracy=onward.accuracy(ema(x), y))
                        evaluation.collect(logits=ema(x))
                assert evaluation.results["logits"].numpy().shape == (7, 3)
                run.log(mean=onward.dist.mean(state["centre"]).sum(), meter=meter.mean)
                run.log_image("weights", model[0].weight)
        standin.waits = []
    assert not standin.faults, standin.faults
    assert [x.is_cpu for x in state.values()] == [False, False, True]
    values = [x.tolist() for x in state.values()], scaler.state_dict(), meter.state_dict()
    return {"bits": kit.bits(model, ema, optimizer), "values": values}, waits


def between_flushes(waits):
    """The waits in the steps that have no flush, and are not among the attempt's first three."""
    return {step: found for step, found in list(waits.items())[3:] if step % 4 and found}


@pytest.mark.parametrize("options", [{}, {"fused": False}, {"exact": True}], ids=str)
def test_nothing_waits_between_flushes_and_a_pause_and_a_crash_change_no_bit(torch_kit, options):
    unbroken = launch(everything, dir="unbroken", **options)
    paused = launch(everything, stop_at=4, **options).wait()
    assert paused.statuses == [75], paused.output
    crashed = launch(everything, kill_at=13, **options).wait()
    assert crashed.statuses == [-signal.SIGKILL], crashed.output
    resumed = launch(everything, **options)
    [(expected, waits)], [(result, waits_after_crash)] = unbroken.results(), resumed.results()
    assert result == expected
    assert "Steps 9 to 12 repeated the last attempt bit for bit." in resumed.output
    assert between_flushes(waits) == between_flushes(waits_after_crash) == {}
    assert 0 < sum(" in numbers " in wait for wait in waits[12]) < 10  # For over 50 values.
    run, whole = onward.open_run("run"), onward.open_run("unbroken")
    assert run.metrics == whole.metrics
    assert len({row["draw"] for row in run.metrics if "draw" in row}) == 16
    best = [torch_kit.net(), torch_kit.net()]  # On the host.
    assert run.load(step="best", ema=best[0]) == whole.load(step="best", ema=best[1])
    assert torch_kit.bits(best[0]) == torch_kit.bits(best[1])
    assert len(list(Path("run/media/weights").iterdir())) == 2


def test_nor_does_any_of_two_ranks_wait_between_flushes():
    [(first, waits), (second, other_waits)] = launch(everything, 2, exact=True).results()
    assert first["bits"] == second["bits"]
    assert between_flushes(waits) == between_flushes(other_waits) == {}


def test_a_planted_read_of_the_device_is_noticed():
    [(_, waits)] = launch(everything, fault="scalar").results()
    assert list(between_flushes(waits)) == [5, 6, 7, 9, 10, 11, 13, 14, 15]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("move", "tensors on two devices"),
        ("numpy", "holds the interpreter's lock"),
        ("synchronize", "a snapshot whose copies have not arrived"),
    ],
)
def test_a_planted_misuse_of_the_device_is_noticed(fault, message):
    job = launch(everything, fault=fault).wait()
    assert job.statuses == [1]
    assert message in job.output


def test_a_device_generator_that_is_not_seeded_is_noticed():
    fault = "generator"
    unbroken = launch(everything, dir="unbroken", fault=fault).wait()
    launch(everything, stop_at=4, fault=fault).wait()
    resumed = launch(everything, fault=fault).wait()
    assert resumed.statuses != [0] or resumed.results()[0][0] != unbroken.results()[0][0]


TENSOR = 520 * 520 * 4  # In bytes. Just over a power of two, which pinning would nearly double.
STATE = 3 * 12 * TENSOR  # The weights and Adam's two moments.


def large(kit, shard=False, one_disk=True, **settings):
    """Gives the bits, and the most host memory that each phase took beyond what it began with."""
    import tracemalloc

    import torch

    from onward.checkpoints import checkpoint, tensor_file, transfer

    if not shard:
        import standin  # noqa: F401
    # What is hashed and sent at a time is scaled down with the model.
    tensor_file._PIECE, tensor_file._THREADS, transfer._PIECE = 1 << 18, 2, 1 << 20
    if not one_disk:
        checkpoint.Checkpoint.is_on_this_machine = lambda self: onward.dist.is_main()
    peaks, began_with = {}, [0]

    def end_phase(name):
        now, peak = tracemalloc.get_traced_memory()
        peaks[name], began_with[0] = peak - began_with[0], now
        tracemalloc.reset_peak()

    with onward.start(dir="run", log_every=1, **settings) as run:
        model = torch.nn.Sequential(*(torch.nn.Linear(520, 520, bias=False) for _ in range(12)))
        if shard:
            torch.distributed.fsdp.fully_shard(model)
        optimizer = torch.optim.Adam(run.parallel(model).parameters())
        tracemalloc.start()
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(onward.Loader(torch.ones(2, 520), 2, micro_batch_size=1), steps=3):
            end_phase("the NaN check" if peaks else "the start")
            for x in step:
                step.backward(model(x).sum())
            optimizer.step(), optimizer.zero_grad()
            run.log(norm=float("inf"))
        end_phase("the save")
        tracemalloc.stop()
    return kit.bits(model, optimizer), peaks


def assert_bounded(peaks, saves):
    assert peaks["the start"] < 5 * TENSOR
    assert peaks["the NaN check"] < 5 * TENSOR
    assert STATE * saves <= peaks["the save"] < STATE * saves * 8 / 7 + 5 * TENSOR


@pytest.mark.parametrize("one_disk", [True, False])
def test_the_host_holds_a_few_tensors_except_for_rank_0s_copy_at_a_save(one_disk):
    options = {"exact": True, "one_disk": one_disk}
    paused = launch(large, 2, stop_at=1, **options).wait()
    assert paused.statuses == [75, 75], paused.output
    [(bits, peaks), (other_bits, other_peaks)] = launch(large, 2, **options).results()
    assert bits == other_bits
    assert_bounded(peaks, saves=True)
    assert_bounded(other_peaks, saves=False)


def test_so_it_does_when_a_sharded_checkpoint_is_resumed_whole():
    paused = launch(large, 2, shard=True, stop_at=1).wait()
    assert paused.statuses == [75, 75], paused.output
    [(_, peaks)] = launch(large).results()
    assert_bounded(peaks, saves=True)
