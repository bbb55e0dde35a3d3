"""Forwarding logged values to trackers and to TensorBoard."""

import contextlib

import onward


def test_a_tracker_gets_each_row_and_tensorboard_one_clean_line(capsys):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    received = []

    def train(attempt):
        with (
            contextlib.suppress(KeyError),
            onward.start(dir="run", tensorboard=True, checkpoint_every=4, log_every=1) as run,
        ):
            (
                run.log.forward_to(lambda *row: received.append(row)),
                run.log.forward_to(lambda *_: 1 / 0),
            )
            run.log(before=1)
            for step in run.steps(steps=8):
                if (attempt, step.index) == (1, 6):
                    raise KeyError
                run.log(attempt=attempt, text="a")

    train(1), train(2)
    assert [step for step, _ in received] == [0, 1, 2, 3, 4, 5, 6, 5, 6, 7, 8]
    assert capsys.readouterr().err.count("A tracker failed") == 2
    points = EventAccumulator("run/tensorboard").Reload().Tensors("attempt")
    assert [(p.step, p.tensor_proto.float_val[0]) for p in points] == [
        (n, 1 + (n > 4)) for n in range(1, 9)
    ]
