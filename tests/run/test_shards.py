"""A run on `Shards`: ranks, workers, kills, evaluations, and files that change."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import Loader, Mix, OnwardError, Shards, dist

import corpus
from processes import Job, command, launch


def rows_seen(patterns, workers=0, kill_at=None, steps=14, **settings):
    """One source for each pattern, and one with indices. Gives each step's rows, and a pass."""
    import json

    from onward.data.shards import lanes

    import corpus

    lanes._WINDOW_RECORDS, lanes._CHUNK_RECORDS = range(2, 8), 3

    settings = {"dir": "run", "checkpoint_every": 1, "log_every": 1, **settings}
    with onward.start(**settings) as run:
        sources = [onward.Shards(each, transform=corpus.tokens, pack=10) for each in patterns]
        sources.append(-np.arange(70).reshape(7, 10))
        mix = onward.Mix(sources, lambda step: [1 + step * n % 3 for n in range(len(sources))])
        size = lambda step: 11 if step < 4 else 26  # noqa: E731
        loader = onward.Loader(mix, size, num_workers=workers, collate_fn=np.stack)
        for step in run.steps(loader, steps=steps):
            own = [row for batch in step for row in batch.tolist()]
            run.log(rows=str([row for rows in dist.gather(own) for row in rows]))
            if step.index == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
        with run.evaluate(
            "test", onward.Loader(onward.Shards(patterns[0], transform=corpus.numbers), 6)
        ) as test:
            for batch in test:
                test.collect(numbers=batch)
    dist.barrier()
    rows = [json.loads(row["rows"]) for row in onward.open_run(run.dir).metrics if "rows" in row]
    return rows, test.results["numbers"].tolist()


def test_batches_are_equal_over_ranks_and_workers_and_after_kills_in_every_format():
    patterns = [
        corpus.write([2, 31, 9], suffix, first=100 * number)
        for number, suffix in enumerate(corpus.SUFFIXES)
    ]
    options = {"patterns": patterns, "steps": 16}
    [(unbroken, evaluated)] = launch(rows_seen, dir="unbroken", **options).results()
    assert [len(rows) for rows in unbroken] == [11] * 4 + [26] * 12
    assert evaluated == list(range(42))
    for ranks, workers, step in ((2, 1, 2), (3, 0, 5), (1, 3, 8), (1, 3, 10), (4, 0, 13)):
        job = launch(rows_seen, ranks, workers=workers, kill_at=step, **options).wait()
        assert -signal.SIGKILL in job.statuses, job.output
    assert launch(rows_seen, 3, workers=2, **options).results() == [(unbroken, evaluated)] * 3


def shares(pattern):
    import corpus

    transformed = []

    def transform(records):
        transformed.extend(numbers := corpus.numbers(records))
        return numbers

    with onward.start(dir="run") as run:
        run.ignore(transformed)
        loader = onward.Loader(onward.Shards(pattern, transform=transform), 8)
        if dist.is_main():
            next(iter(loader))
            transformed.clear()
        used = [n for step in run.steps(loader, steps=300) for x in step for n in x.tolist()]
    work, plain = len(transformed), onward.Loader(loader.dataset, 7)
    return used, work, [batch.tolist() for batch in plain]


@pytest.mark.parametrize("counts", [[100] * 24, [2400]], ids=["many files", "one file"])
def test_a_rank_transforms_about_its_own_share_and_a_pass_has_each_record_once(counts):
    results = launch(shares, 3, pattern=corpus.write(counts, padding=2000)).results()
    assert sorted(n for used, _, _ in results for n in used) == list(range(2400))
    assert max(work for _, work, _ in results) < 2400 * 0.55
    assert {len(plain) for _, _, plain in results} == {343}  # The last batch is topped up.
    assert {n for _, _, plain in results for batch in plain for n in batch} == set(range(2400))


def train(pattern="data/*", steps=30, size=4, skip_bad=0, **settings):
    settings = {"dir": "run", "framework": "none", "log_every": 1, **settings}
    with onward.start(**settings) as run:
        shards = Shards(pattern, transform=corpus.numbers, skip_bad=skip_bad)
        for step in run.steps(Loader(shards, size, collate_fn=list), steps=steps):
            run.log(samples=json.dumps([n for batch in step for n in batch]))
    return samples_of(run.dir)


def samples_of(folder):
    return [n for row in onward.open_run(folder).metrics for n in json.loads(row["samples"])]


def pause(step=5, **options):
    with pytest.raises(SystemExit):
        train(stop_at=step, **options)


def test_a_pause_at_any_step_changes_nothing_and_the_files_may_move(caplog):
    corpus.write([25, 3, 12])
    unbroken = train(dir="unbroken", steps=13)
    for step in range(1, 13):
        pause(step, steps=13)
    shutil.copytree("data", "moved", copy_function=shutil.copyfile)
    assert train("moved/*", steps=13) == unbroken
    assert "The batch of step 12 was loaded again, and is the same." in caplog.text


def test_the_position_does_not_grow_with_the_files():
    corpus.write([2] * 700)
    train(steps=100)
    [position] = Path("run/checkpoints").glob("*/_shards1.safetensors")
    assert position.stat().st_size < 4000


@pytest.mark.parametrize("resume", [False, True])
def test_a_file_that_has_changed_or_vanished_is_refused(resume):
    corpus.write([20, 20, 20])
    pause()
    content = (path := Path("data/00020-1.jsonl")).read_bytes()
    path.write_bytes(content.replace(b'"n": 30', b'"n": 99'))
    with pytest.raises(OnwardError, match="have changed: `00020-1.jsonl`"):
        train(resume=resume)
    path.unlink()
    with pytest.raises(OnwardError, match="are gone: `00020-1.jsonl`"):
        train(resume=resume)
    path.write_bytes(content)
    assert train() == train(dir="unbroken")


def test_more_files_need_resume_and_come_in_at_the_next_pass():
    corpus.write([20, 20], first=20)
    pause()
    corpus.write([20])
    with pytest.raises(OnwardError, match="more files.*`00000-0.jsonl`.*resume"):
        train()
    pause(7, resume=True)
    samples = train(steps=25)
    assert (sorted(samples[:40]), sorted(samples[40:])) == (list(range(20, 60)), list(range(60)))
    assert "were added to `Shards`" in command("show", "run").stdout


def test_skip_bad_may_be_added_at_a_resume_and_is_recorded():
    corpus.write([300, 300], padding=2000)
    path = Path("data/00300-1.jsonl")
    path.write_bytes(path.read_bytes().replace(b'"n": 450', b'"n"; 450'))
    with pytest.raises(OnwardError, match="00300-1.jsonl: line 151 is not JSON"):
        train(steps=149, checkpoint_every=5)
    assert onward.open_run("run").checkpoints
    assert train(steps=149, skip_bad=1) == train(steps=149, skip_bad=1, dir="unbroken")
    assert "line 151" in " ".join(command("show", "run").stdout.split())


def test_a_source_goes_on_in_a_later_loop_also_within_a_mix():
    def script(**settings):
        with onward.start(framework="none", **settings) as run:
            for size, total, others in ((3, 4, []), (5, 6, []), (4, 15, [range(100, 109)])):
                data = Shards("data/*", transform=corpus.numbers)
                data = Mix([data, *others], [1, 1]) if others else data
                for step in run.steps(Loader(data, size, collate_fn=list), steps=total):
                    run.log(samples=json.dumps([n for batch in step for n in batch if n < 100]))
        return samples_of(run.dir)

    corpus.write([25, 15])
    for step in (3, 4, 5, 9):
        with pytest.raises(SystemExit):
            script(dir="run", stop_at=step)
    assert script(dir="run") == (unbroken := script(dir="unbroken"))
    assert sorted(unbroken) == list(range(40))


@pytest.mark.parametrize("filters_first", [True, False])
def test_another_transform_in_a_later_loop_repeats_no_record(filters_first):
    def filtered(records):
        return [n for n in corpus.numbers(records) if n % 5 == 0]

    pattern, seen = corpus.write([900] * 4, padding=1000), []
    transforms = [filtered, corpus.numbers][:: 1 if filters_first else -1]
    with onward.start(dir="run", framework="none") as run:
        for transform, total in zip(transforms, (30, 60), strict=True):
            for step in run.steps(Loader(Shards(pattern, transform=transform), 8), steps=total):
                seen += [n for batch in step for n in batch.tolist()]
    assert len(set(seen)) == len(seen) == 480


@pytest.mark.parametrize(
    ("counts", "suffix"), [([90], "tar"), ([9, 30] * 6, "jsonl"), ([50], "parquet")]
)
def test_an_evaluation_collects_in_the_files_order_whatever_the_batch_size(counts, suffix):
    def collected(size, **options):
        with run.evaluate("test", Loader(Shards(pattern, **options), size)) as evaluation:
            for batch in evaluation:
                evaluation.collect(samples=batch)
        return evaluation.results["samples"].tolist()

    pattern = corpus.write(counts, suffix)
    with onward.start(dir="run", framework="none") as run:
        assert collected(7, transform=corpus.numbers) == list(range(sum(counts)))
        rows, other = (collected(size, transform=corpus.tokens, pack=11) for size in (3, 8))
    assert rows == other
    assert len(rows) == sum(len(corpus.tokens_of(n)) for n in range(sum(counts))) // 11


def test_a_step_of_shards_can_be_replayed_from_a_checkpoint(write):
    script = """
import corpus, onward
with onward.start(dir="run", checkpoint_every=2) as run:
    shards = onward.Shards("data/*", transform=corpus.numbers)
    for step in run.steps(onward.Loader(shards, 4), steps=5):
        run.log(total=step.sum(sum))
"""
    corpus.write([20, 20])
    Job([write("train.py", script)], framework="none").succeed()
    done = command("replay", "run", "--step", 4, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["values"]["total"] == onward.open_run("run").metrics[3]["total"]
