"""A resume on machines that do not share rank 0's disk."""

from pathlib import Path

import onward
from onward import dist

from processes import launch


def with_own_state(room=None, **settings):
    import resource

    from onward.checkpoints import checkpoint, transfer

    # As if ranks 1 and 2 were on a second machine. `cli/test_launch.py` has real separate disks.
    checkpoint.Checkpoint.is_on_this_machine = lambda self: dist.is_main()
    transfer._PIECE = 1000  # So that a file has many pieces, and the last is short.
    copy_on_this_machine, written = transfer._copy_on_this_machine, []

    def watched(*arguments, **keywords):
        copy = copy_on_this_machine(*arguments, **keywords)
        written.append(bool(copy and copy.is_writer))
        return copy

    transfer._copy_on_this_machine = watched
    with onward.start(dir="run", **settings) as run:
        if room and dist.rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        shared, own = np.zeros(5000), np.zeros(300)  # noqa: F821
        run.track(shared=shared, own=own)
        for step in run.steps(steps=4):
            shared += np.arange(5000) * step.index  # noqa: F821
            own += dist.rank()
    return shared.tolist(), set(own), sum(written)


def paused_on_two_machines():
    Path("tmp").mkdir()
    options = {"env": {"TMPDIR": Path("tmp").absolute()}}
    job = launch(with_own_state, 3, stop_at=3, **options).wait()
    assert job.statuses == [75] * 3, job.output
    return options


def test_each_rank_gets_its_files_and_a_machine_writes_a_common_file_once():
    shared, own, written = zip(
        *launch(with_own_state, 3, **paused_on_two_machines()).results(), strict=True
    )
    assert shared == ([6.0 * number for number in range(5000)],) * 3
    assert own == ({0}, {4}, {8})
    assert written == (0, 2, 1)
    assert list(Path("tmp").glob("onward-*")) == []


def test_a_machine_with_no_room_for_a_file_stops_all_ranks_with_advice():
    job = launch(with_own_state, 3, room=20_500, **paused_on_two_machines()).wait()
    assert job.statuses == [1] * 3
    assert "Rank 1 does not see" in job.output
    assert "File too large. Set TMPDIR" in job.output
