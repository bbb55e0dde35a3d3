"""What has not changed is written only once, in two copies, and each folder is still whole."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onward
from onward.checkpoints import folder, manifest, sharing, verification
from onward.checkpoints.tensor_file import TensorFile
from onward.rundir.sources import checkpoint_at
from onward.storage import Location

import toys
from processes import command, launch

MIB = 1 << 20


def make_state():
    base = np.random.default_rng(0).random(MIB // 2)
    return {"base": base, "buffer": np.zeros(8 * MIB, np.uint8), "adapter": np.zeros(300)}


def advance(state, index):
    state["adapter"] += 1
    state["buffer"][index * 300_000 : (index + 1) * 300_000] = index + 1


def state_at(step):
    state = make_state()
    for index in range(step):
        advance(state, index)
    return state


def assert_equal(state, expected):
    assert all(np.array_equal(state[key], expected[key]) for key in expected)


def train(steps=8, at_step=lambda step: None, **settings):
    settings = {"dir": "run", "framework": "none", "checkpoint_every": 1, **settings}
    with contextlib.suppress(SystemExit), onward.start(**settings) as run:
        run.track(state=(state := make_state()))
        for step in run.steps(steps=steps):
            advance(state, step.index)
            at_step(step)
    return state


@pytest.fixture
def written(monkeypatch):
    """The size of each state file as it is written."""
    sizes, write = [], TensorFile.write

    def noting(self, path, *arguments, **options):
        write(self, path, *arguments, **options)
        sizes.append(path.stat().st_size)

    monkeypatch.setattr(TensorFile, "write", noting)
    return sizes


def test_from_the_third_save_on_only_the_changed_blocks_are_written_also_after_a_resume(written):
    train(stop_at=4)
    assert_equal(train(), state_at(8))
    assert min(written[:2]) > 12 * MIB
    assert max(written[2:]) < 3.1 * MIB
    for step in onward.open_run("run").checkpoints:
        shutil.copytree(f"run/checkpoints/{manifest.folder_name(step)}", f"alone-{step}")
    shutil.rmtree("run")
    for step in (6, 7, 8):
        assert_equal(
            onward.load(f"alone-{step}/state.safetensors", framework="numpy"), state_at(step)
        )


def flip_a_byte(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("timed", [False, True])
def test_one_damaged_file_never_costs_all_checkpoints_and_is_not_passed_on(timed, monkeypatch):
    if timed:  # Then each save replaces an earlier one.
        from onward.run import sync_schedule

        monkeypatch.setattr(sync_schedule, "SHORTEST_SECONDS", 1e-6)
        monkeypatch.setattr(sync_schedule, "_STALLED", 1e9)
        monkeypatch.setattr(sync_schedule, "_WRITING", 1e9)

    train(
        stop_at=6,
        at_step=lambda _: toys.wait_for_writer(),
        log_every=1,
        checkpoint_every="auto" if timed else 1,
    )
    files = {path.stat().st_ino: path for path in Path("run").glob("checkpoints/*/*.safetensors")}
    assert any(path.name.startswith("shared-") for path in files.values())
    for path in files.values():
        flip_a_byte(path, path.stat().st_size // 4)
        assert verification.newest_whole(folder.CheckpointFolder(Path("run/checkpoints")).paths())[
            0
        ]
        flip_a_byte(path, path.stat().st_size // 4)
    damaged = max(Path("run/checkpoints/step-00000005").glob("shared-*"), key=os.path.getsize)
    flip_a_byte(damaged, MIB)
    assert "DAMAGED  checkpoints/step-00000005" in command("verify", "run").stdout
    assert_equal(train(10, checkpoint_every=1), state_at(10))
    assert command("verify", "run").stdout.count("ok       checkpoints") == 3


def test_without_hard_links_every_file_is_whole(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    train(4)
    assert not list(Path("run").glob("checkpoints/*/shared-*"))
    onward.open_run("run").load(state=(state := {}))
    assert_equal(state, state_at(4))


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 600), st.integers(0, 99), st.integers(-60, 60)), max_size=7)
)
def test_any_edits_and_changes_of_length_come_back(edits):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as scratch:
        for name, value in (
            ("_BLOCK", 100),
            ("_PROBE", 8),
            ("_SMALLEST_TENSOR", 1),
            ("_LEAST_SAVED", 1),
            ("_LEAST_USED", 0),
        ):
            patch.setattr(sharing, name, value)
        expected = {}
        with onward.start(dir=scratch, framework="none", checkpoint_every=1, keep=9) as run:
            run.track(
                state=(state := {"x": np.arange(600.0), "odd": np.arange(33, dtype=np.uint8)})
            )
            for step in run.steps(steps=len(edits)):
                start, count, growth = edits[step.index]
                state["x"] = np.resize(state["x"], len(state["x"]) + growth)
                state["x"][start : start + count] += 1
                expected[step.index + 1] = {key: x.copy() for key, x in state.items()}
        for step, saved in expected.items():
            onward.open_run(scratch).load(step=step, state=(loaded := {}))
            assert_equal(loaded, saved)


def test_a_checkpoint_that_is_open_can_be_read_after_rotation_has_deleted_it():
    train(stop_at=3)
    with checkpoint_at("run", 3) as checkpoint:
        train()
        assert not checkpoint.path.exists()
        [file] = checkpoint.files_of("state")
    assert np.array_equal(file.tensors["buffer"][1], state_at(3)["buffer"])


@pytest.mark.parametrize("on_s3", [False, True])
def test_the_mirror_gets_shared_content_only_twice(on_s3, request, monkeypatch):
    mirror = request.getfixturevalue("bucket").url if on_s3 else "mirror"
    sizes, upload = [], Location.upload
    monkeypatch.setattr(
        Location, "upload", lambda to, file: (sizes.append(file.stat().st_size), upload(to, file))
    )
    for step in range(1, 7):
        train(stop_at=step, mirror=mirror)
    assert sum(size > 4 * MIB for size in sizes) == 2
    shutil.rmtree("run")
    assert_equal(train(mirror=mirror), state_at(8))


def with_frozen_layer(kit, one_disk=True, **settings):
    from onward.checkpoints import checkpoint

    if not one_disk:
        checkpoint.Checkpoint.is_on_this_machine = lambda self: onward.dist.is_main()
    with onward.start(**{"dir": "run", "checkpoint_every": 1, **settings}) as run:
        nn = kit.nn
        model = nn.Sequential(nn.Linear(6, 600), nn.Linear(600, 600), nn.Linear(600, 3))
        kit.freeze(model[1].weight)
        optimizer = kit.optimizer("SGD", run.parallel(model).parameters(), 0.01)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(onward.Loader(toys.arrays(), 8), steps=6):
            for x, y in step:
                step.backward(kit.loss(model, x, y))
            kit.update(optimizer)
    return kit.bits(model)


def test_ranks_on_another_disk_get_the_shared_files_and_export_can_leave_them_out(framework):
    unbroken = launch(with_frozen_layer, 2, framework, dir="unbroken")
    assert launch(with_frozen_layer, 2, framework, stop_at=4).wait().statuses == [75, 75]
    assert list(Path("run/checkpoints/step-00000004").glob("shared-*-model.safetensors"))
    assert launch(with_frozen_layer, 2, framework, one_disk=False).results() == unbroken.results()
    assert command("export", "run", "--trained", "-o", "a.safetensors").returncode == 0
    keys = sorted(onward.load("a.safetensors", framework="numpy"))
    assert keys == ["0.bias", "0.weight", "1.bias", "2.bias", "2.weight"]
