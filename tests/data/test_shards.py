"""`Shards` in a plain loop, in one process: formats, passes, packing and bad files."""

import collections
import itertools
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onward import Loader, Mix, OnwardError, Shards, cycle
from onward.data.shards import files, formats, lanes

import corpus


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    """So that a small file has several windows, and a window several chunks."""
    monkeypatch.setattr(lanes, "_WINDOW_RECORDS", range(2, 8))
    monkeypatch.setattr(lanes, "_CHUNK_RECORDS", 3)


def loader_of(pattern, size=4, *, workers=0, shuffle=True, micro=None, **options):
    shards = Shards(pattern, **{"transform": corpus.numbers, **options})
    settings = {"num_workers": workers, "shuffle": shuffle, "micro_batch_size": micro}
    return Loader(shards, size, collate_fn=list, **settings)


def flat(batches):
    return [sample for batch in batches for sample in batch]


@pytest.mark.parametrize("suffix", corpus.SUFFIXES)
def test_each_pass_has_each_record_once_in_an_order_of_its_own(suffix):
    pattern = corpus.write([3, 0, 90, 27], suffix)
    loader = loader_of(pattern)
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == list(range(120))
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 20
    assert flat(loader_of(pattern, workers=2)) == first
    assert list(Shards(pattern, transform=corpus.numbers)) == list(range(120))


@pytest.mark.parametrize("suffix", corpus.SUFFIXES)
def test_a_position_continues_from_any_micro_batch(suffix):
    pattern = corpus.write([40, 9], suffix)
    unbroken = cycle(loader_of(pattern, 6, micro=4))
    pairs = [(json.dumps(unbroken.state_dict()), next(unbroken)) for _ in range(30)]
    for number in range(22):
        (resumed := cycle(loader_of(pattern, 6, micro=4))).load_state_dict(
            json.loads(pairs[number][0])
        )
        assert list(itertools.islice(resumed, 8)) == [batch for _, batch in pairs[number:][:8]]


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=12).filter(lambda counts: sum(counts) > 9),
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.integers(1, 20),
    st.integers(1, 30),
)
def test_packing_drops_no_token_whatever_the_files_the_lanes_and_the_batch_sizes(
    counts, sizes, lanes, pack
):
    with tempfile.TemporaryDirectory() as folder:
        pattern, options = corpus.write(counts, folder=folder), {"pack": pack, "lanes": lanes}
        loader = loader_of(
            pattern, lambda step: sizes[step % len(sizes)], transform=corpus.tokens, **options
        )
        rows = [flat(loader) for _ in range(3)]
    every = [token for n in range(sum(counts)) for token in corpus.tokens_of(n)]
    assert {row.shape for row in flat(rows)} <= {(pack,)}
    for passes in (1, 2, 3):
        seen = collections.Counter(np.concatenate([[], *flat(rows[:passes])]).tolist())
        assert max(seen.values(), default=0) <= passes
        assert seen.total() == passes * len(every) // pack * pack
        assert seen.keys() <= set(every)


def test_a_large_file_is_read_in_ranges_that_meet_at_the_ends_of_lines(monkeypatch):
    for module in (lanes, formats):
        monkeypatch.setattr(module, "LARGE", 333)
    samples = flat(loader_of(corpus.write([400, 2]), 16))
    assert sorted(samples) == list(range(402))
    assert len({n // 100 for n in samples[:16]}) >= 4


def test_a_transform_may_give_any_number_of_samples_and_its_draws_are_seeded():
    def transform(records):
        return [(x["n"], random.random()) for x in records for _ in range(x["n"] % 3)]

    pattern, before = corpus.write([30, 30]), random.getstate()
    samples = flat(loader_of(pattern, transform=transform))
    assert random.getstate() == before
    assert samples == flat(loader_of(pattern, transform=transform, workers=3))
    assert sorted(n for n, _ in samples) == [n for n in range(60) for _ in range(n % 3)]
    assert len({draw for _, draw in samples}) == len(samples)


def test_rows_are_integer_tensors_of_the_framework(kit):
    def tensors(records):
        return [kit.tensor(each, "int64") for each in corpus.tokens(records) if each]

    shards = Shards(corpus.write([30]), transform=tensors, pack=5)
    batch = next(iter(Loader(shards, 3, num_workers=1)))
    assert (list(batch.shape), str(batch.dtype)) == ([3, 5], f"{kit.name}.int64")


def test_large_tensors_arrive_whole_from_workers(torch_kit):
    def pictures(records):
        return [
            (torch_kit.lib.arange(3 * 2**16).view(-1, 3) + n).T for n in corpus.numbers(records)
        ]

    here, there = (
        flat(loader_of(corpus.write([9]), transform=pictures, workers=n)) for n in (0, 2)
    )
    assert all(a.equal(b) for a, b in zip(here, there, strict=True))


def test_read_gives_any_other_format(write):
    for number in range(3):
        write(f"{number}.txt", "".join(f"{number}-{n}\n" for n in range(20)))
    loader = loader_of(
        "{0..2}.txt", read=lambda path: Path(path).read_text().split(), transform=None
    )
    assert sorted(flat(loader)) == sorted(f"{a}-{b}" for a in range(3) for b in range(20))


def test_a_mix_takes_each_source_in_its_proportion_and_has_no_end():
    shards = Shards(corpus.write([50, 30]), transform=corpus.numbers)
    mix = Mix([shards, range(100, 110)], weights=lambda step: [3, 1] if step < 10 else [1, 1])
    batches = list(itertools.islice(Loader(mix, 4, collate_fn=list), 35))
    assert [sum(n >= 100 for n in batch) for batch in batches] == [1] * 10 + [2] * 25
    assert sorted(n for n in flat(batches) if n < 100) == list(range(80))
    with pytest.raises(TypeError, match="has no length"):
        len(mix)


def test_a_bom_blank_lines_crlf_and_capitals_change_nothing(write):
    pattern = corpus.write([30, 7, 20])
    for path in Path("data").iterdir():
        lines = path.read_bytes().replace(b"\n", b"\r\n \r\n")
        write(f"other/{path.name.upper()}", b"\xef\xbb\xbf" + lines.rstrip())
    assert list(loader_of("other/*")) == list(loader_of(pattern))


def test_what_pythons_json_writes_is_read(write):
    records = [{"text": "\ud83d", "score": float("inf"), "id": 2**70}]
    assert list(Shards(write("a.jsonl", json.dumps(records[0])))) == records


def test_a_broken_record_is_named_and_can_be_skipped(write, caplog):
    lines = corpus.encoded(range(30), "jsonl").splitlines(keepends=True)
    lines[11], lines[20] = b'{"n": 11,\n', b'{"text": "no number"}\n'
    path = write("a.jsonl", b"\n" + b"".join(lines))
    with pytest.raises(OnwardError, match=r"a.jsonl: line 13 is not JSON.*`skip_bad=1`"):
        flat(loader_of(path, shuffle=False, lanes=1))
    with pytest.raises(
        OnwardError, match=r"(?s)line 22 makes `transform` fail.*`skip_bad=2`.*Traceback"
    ):
        flat(loader_of(path, shuffle=False, lanes=1, skip_bad=1, workers=1))
    caplog.clear()
    loader = loader_of(path, skip_bad=2)
    assert sorted(flat(loader)) == sorted(flat(loader)) == sorted(set(range(30)) - {11, 20})
    assert caplog.text.count("Skipped: ") == 2


@pytest.mark.parametrize("suffix", corpus.SUFFIXES)
@pytest.mark.parametrize("kept", [0.3, 0.5])
def test_a_cut_file_is_named_and_the_rest_of_it_can_be_skipped(suffix, kept):
    pattern = corpus.write([60, 20], suffix)
    content = (path := Path(f"data/00000-0.{suffix}")).read_bytes()
    path.write_bytes(content[: int(len(content) * kept) // 512 * 512 or int(len(content) * kept)])
    with pytest.raises(OnwardError, match=rf"{path.name}.*(line \d+|byte \d+|its start)"):
        flat(loader_of(pattern))
    samples = sorted(flat(loader_of(pattern, skip_bad=1)))
    assert samples == [*range(len(samples) - 20), *range(60, 80)]
    assert len(samples) < 60


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"files": "missing/*.jsonl"}, "No file matches missing/"),
        ({"files": "data"}, "or a glob such as"),
        ({"files": []}, "Give it a glob"),
        ({"files": ["data/*", "data/*.jsonl"]}, "is given twice"),
        ({"files": __file__}, "cannot tell the format"),
        ({"pack": 0}, "`pack` is 0"),
        ({"pack": 4}, "must be a sequence of whole numbers"),
        ({"transform": lambda records: {"input_ids": []}}, "returned a dict"),
        ({"transform": lambda records: []}, "gave no sample"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(OnwardError, match=message):
        list(Loader(Shards(**{"files": corpus.write([5]), **arguments}), 2))


def test_a_json_document_is_not_taken_for_lines(write):
    with pytest.raises(OnwardError, match="a.json is one JSON document.*`read=`"):
        list(Shards(write("a.json", json.dumps([{"n": 1}], indent=2))))


def test_cycling_goes_on_from_a_loaders_position_after_the_last_batch_of_a_pass():
    unbroken = cycle(loader := loader_of(corpus.write([8])))
    next(unbroken), next(unbroken)
    (resumed := loader_of("data/*")).load_state_dict(loader.state_dict())
    assert next(cycle(resumed)) == next(unbroken)


def test_a_file_in_utf_16_is_named(write):
    with pytest.raises(OnwardError, match="a.jsonl is in UTF-16"):
        list(Shards(write("a.jsonl", '{"n": 1}\n'.encode("utf-16")), skip_bad=9))


def test_a_worker_that_dies_is_an_error():
    import os

    with pytest.raises(OnwardError, match="has died"):
        flat(loader_of(corpus.write([9]), transform=lambda records: os._exit(1), workers=1))


@pytest.mark.parametrize("suffix", ["jsonl.gz", "parquet", "tar"])
def test_files_on_s3_are_read_with_retries(bucket, monkeypatch, suffix):
    import s3fs

    pattern, real, calls = corpus.write([20, 30], suffix), files._Remote._range, itertools.count()
    s3fs.S3FileSystem().put("data", f"{bucket.url}/data", recursive=True)

    def failing_at_times(*arguments):
        if next(calls) % 2 == 0:
            raise ConnectionResetError
        return real(*arguments)

    monkeypatch.setattr(files._Remote, "_range", failing_at_times)
    monkeypatch.setattr(files, "_RETRY_SECONDS", (0,))
    remote, local = f"{bucket.url}/{pattern}", list(loader_of(pattern))
    assert list(loader_of(remote)) == list(loader_of(remote, workers=1)) == local
    monkeypatch.setattr(files._Remote, "_range", lambda *_: 1 / 0)
    with pytest.raises(OnwardError, match="Cannot read s3://"):  # An outage is no bad record.
        flat(loader_of(remote, skip_bad=9))
