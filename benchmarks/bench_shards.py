"""`Shards` beside Zephon, Hugging Face's streaming and WebDataset. Each gets both cores."""

import contextlib
import functools
import io
import itertools
import json
import os
import random
import sysconfig
import time
from pathlib import Path

import datasets
import numpy as np
import psutil
import pyarrow.parquet
import tokenizers
import torch
import webdataset
import zephon
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

import onward

from timing import Timed, compare, quiet

os.environ["TOKENIZERS_PARALLELISM"] = "false"
PACK, BATCH, END = 1024, 16, 50256


@functools.cache
def tokenizer():
    return tokenizers.Tokenizer.from_pretrained("openai-community/gpt2")


@functools.cache
def documents():
    """Python's own library, cut into texts of 500 to 8,000 characters."""
    rng, found = random.Random(0), []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = " ".join(path.read_text(errors="replace").split())
        while text:
            found.append(text[: (length := rng.randrange(500, 8000))])
            text = text[length:]
    return found


def tokenize(records):
    return [[*x.ids, END] for x in tokenizer().encode_batch_fast([x["text"] for x in records])]


def ids_of(records):
    return [record["input_ids"] for record in records]


@functools.cache
def jsonl(kind, files, each=1000):
    (folder := Path(f"{kind}-{files}")).mkdir()
    records = [{"text": text} for text in documents()]
    if kind == "tokens":
        records = [{"input_ids": ids} for ids in tokenize(records)]
    lines, rng = [json.dumps(record) + "\n" for record in records], random.Random(1)
    for number in range(files):
        (folder / f"{number:04d}.jsonl").write_text("".join(rng.choices(lines, k=each)))
    return folder


def count(batches, steps):
    taken = sum(1 for _ in itertools.islice(batches, steps))
    assert taken == steps
    return taken


def our_loader(folder, transform):
    shards = onward.Shards(folder / "*", transform=transform, pack=PACK)
    return onward.Loader(shards, BATCH, num_workers=2)


def in_a_run(loader, steps):
    with onward.start(dir="run", fresh=True) as run:
        return sum(1 for step in run.steps(loader(), steps=steps) for _ in step)


class Bare(IterableDataset):
    """It only parses, transforms and packs."""

    def __init__(self, folder, transform):
        self.files, self.transform = sorted(folder.iterdir()), transform

    def __iter__(self):
        tokens, size = [], BATCH * PACK
        for path in self.files[get_worker_info().id :: 2]:
            with path.open("rb") as lines:
                while records := list(map(json.loads, itertools.islice(lines, 16))):
                    for ids in self.transform(records):
                        tokens += ids
                    while len(tokens) >= size:
                        yield torch.from_numpy(np.array(tokens[:size]).reshape(BATCH, PACK))
                        del tokens[:size]


def pipeline(folder, kind, runner):
    source = StaticMixtureWorkSource(
        [Dataset.from_path("a", str(folder))], {"a": 1.0}, exhausted_policy="repeat"
    )
    made = zephon.Pipeline(source)
    if kind == "text":
        options = {"field": "text", "add_attention_mask": False, "special_tokens": "eos"}
        made = made.tokenize(tokenizer_id="openai-community/gpt2", parallelism=2, **options)
    packed = made.pack_flat(PACK, algorithm="wrap", tokens_field="input_ids", emit_positions=False)
    return packed.batch(BATCH).options(runner=runner, auto_validation="off")


def with_zephon(folder, kind, runner, steps):
    os.environ["TOKENIZERS_PARALLELISM"] = "true" if runner == "inline" else "false"
    with contextlib.closing(iter(pipeline(folder, kind, runner))) as batches:
        taken = count((batch.to_training() for batch in batches), steps)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return taken


def time_packing():
    tokenizer()
    for kind, transform, steps in (("text", tokenize, 600), ("tokens", ids_of, 1200)):
        folder = jsonl(kind, 32)
        loader = functools.partial(our_loader, folder, transform)
        peers = {
            f"Zephon, {runner}": functools.partial(with_zephon, folder, kind, runner, steps)
            for runner in ("inline", "threads")
        }
        bare = DataLoader(Bare(folder, transform), None, num_workers=2)
        compare(
            f"A step of 16 rows of 1,024 tokens in a whole run, from JSON Lines of {kind}",
            functools.partial(in_a_run, loader, steps),
            peers,
            functools.partial(count, bare, steps),
            per=steps,
            turns=3,
        )


def time_a_resume():
    def ours(folder, step, stop_at=None):
        """Timed from the making of the `Shards`. An exception leaves the checkpoint as it is."""
        with onward.start(dir=f"{folder}-{step}", stop_at=stop_at) as run:
            began = time.perf_counter()
            for each in run.steps(our_loader(folder, tokenize), steps=10**6):
                if list(each) and stop_at is None:
                    raise StopIteration(Timed(time.perf_counter() - began))

    def resumed(folder, step):
        try:
            ours(folder, step)
        except StopIteration as stop:
            return stop.value

    def zephon_resumed(folder, state):
        began = time.perf_counter()
        (made := pipeline(folder, "text", "threads")).restore(state)
        with contextlib.closing(iter(made)) as batches:
            next(batches)
            return Timed(time.perf_counter() - began)

    tokenizer()
    for files, step in ((32, 600), (320, 600), (320, 6000)):
        folder, peers = jsonl("text", files), {}
        with quiet(), contextlib.suppress(SystemExit):
            ours(folder, step, stop_at=step)
        if files == 32:
            with contextlib.closing(iter(made := pipeline(folder, "text", "threads"))) as batches:
                count(batches, step)
                peers["Zephon"] = functools.partial(zephon_resumed, folder, made.checkpoint())
        title = f"The first batch of `Shards` after a resume at step {step:,}, of {files} files"
        compare(title, functools.partial(resumed, folder, step), peers, turns=5)


def time_parquet():
    Path("parquet").mkdir()
    rng, size, steps = random.Random(0), 64, 2000
    for number in range(32):
        table = pyarrow.table({"text": rng.choices(documents(), k=4096), "n": range(4096)})
        options = {"row_group_size": 1024, "use_dictionary": False}
        pyarrow.parquet.write_table(table, f"parquet/{number:04d}.parquet", **options)
    stream = datasets.load_dataset("parquet", data_dir="parquet", split="train", streaming=True)

    def ours(workers):
        return onward.Loader(onward.Shards("parquet/*"), size, num_workers=workers)

    for workers in (0, 2):
        peer = DataLoader(stream.shuffle(seed=0), size, num_workers=workers)
        compare(
            f"A batch of 64 texts from Parquet, shuffled, {workers} workers",
            lambda workers=workers: count(ours(workers), steps),
            {"Hugging Face": functools.partial(count, peer, steps)},
            per=steps,
            turns=3,
        )


def picture(record):
    image = Image.open(io.BytesIO(record["jpg"])).resize((224, 224), Image.BILINEAR)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float(), int(record["cls"])


def pictures(records):
    return list(map(picture, records))


def time_tar():
    Path("tar").mkdir()
    rng, size, steps, jpegs = np.random.default_rng(0), 32, 150, []
    for _ in range(64):
        noise = Image.fromarray(rng.integers(256, size=(94, 125, 3), dtype=np.uint8))
        noise.resize((500, 375), Image.BICUBIC).save(jpeg := io.BytesIO(), "JPEG", quality=85)
        jpegs.append(jpeg.getvalue())
    for number in range(16):
        with webdataset.TarWriter(f"tar/{number:04d}.tar") as writer:
            for n in range(400):
                writer.write({"__key__": f"{number}-{n}", "jpg": jpegs[n % 64], "cls": n})
    shuffled = webdataset.WebDataset("tar/{0000..0015}.tar", shardshuffle=16).shuffle(1000)
    for workers in (0, 2):
        ours = onward.Loader(onward.Shards("tar/*", transform=pictures), size, num_workers=workers)
        peer = DataLoader(shuffled.map(picture), size, num_workers=workers)
        compare(
            f"A batch of 32 JPEGs from tar files, as floats of 224 by 224, {workers} workers",
            functools.partial(count, ours, steps),
            {"WebDataset": functools.partial(count, peer, steps)},
            per=steps,
            turns=3,
        )


def time_memory():
    seen, process = [], psutil.Process()
    for number, _ in enumerate(our_loader(jsonl("tokens", 320), ids_of), 1):
        if number % 3000 == 0:
            every = (process, *process.children())
            seen.append(sum(x.memory_full_info().pss for x in every if x.status() != "zombie"))
    listed = ", ".join(f"{each >> 20:,}" for each in seen)
    print(
        f"| Memory with its workers, after each 3,000 batches of `Shards` | {listed} MiB | | | | |"
    )
