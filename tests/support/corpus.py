"""Small datasets in files, whose records are numbered."""

import gzip
import io
import json
import sys
import tarfile
from pathlib import Path

SUFFIXES = ["jsonl", "jsonl.gz", "jsonl.zst", "parquet", "tar", "tar.gz"]


def tokens_of(number):
    """No token is in two records."""
    return list(range(number * 16, number * 16 + number % 13))


def encoded(numbers, suffix, padding=0):
    records = [{"n": n, "tokens": tokens_of(n), "text": "x" * padding} for n in numbers]
    buffer = io.BytesIO()
    if suffix == "parquet":
        import pyarrow.parquet

        table = pyarrow.Table.from_pylist(records or [{"n": 0}]).slice(0, len(records))
        pyarrow.parquet.write_table(table, buffer, row_group_size=7, use_dictionary=False)
    elif suffix.startswith("tar"):
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for record in records:
                for name, content in (("cls", str(record["n"])), ("json", json.dumps(record))):
                    member = tarfile.TarInfo(f"part/{record['n']}.{name}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content.encode()))
    else:
        buffer.write("".join(json.dumps(record) + "\n" for record in records).encode())
    if suffix.endswith("zst"):
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        return zstd.compress(buffer.getvalue())
    return gzip.compress(buffer.getvalue()) if suffix.endswith("gz") else buffer.getvalue()


def write(counts, suffix="jsonl", folder="data", first=0, padding=0):
    """One file for each count. Gives their glob."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, count in enumerate(counts):
        content = encoded(range(first, first + count), suffix, padding)
        Path(folder, f"{first:05d}-{number}.{suffix}").write_bytes(content)
        first += count
    return f"{folder}/*.{suffix}"


def _plain(record):
    return json.loads(record["json"]) if "__key__" in record else record


def numbers(records):
    return [_plain(record)["n"] for record in records]


def tokens(records):
    return [_plain(record)["tokens"] for record in records]
