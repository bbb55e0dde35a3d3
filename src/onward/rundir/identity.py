"""What makes two launches the same run."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

import xxhash

ALWAYS_IGNORED = ("num_workers", "workers")


@dataclasses.dataclass(frozen=True)
class Identity:
    script: str
    config: dict[str, str]  # Flat, and with no secrets.
    seed: int
    exact: bool
    weights: str | None  # The checksum of their content.

    def _facts(self, ignore: Iterable[str]) -> dict[str, Any]:
        names = [*ALWAYS_IGNORED, *ignore]

        def is_ignored(key: str) -> bool:
            """A bare name counts at any depth, and a dotted one from the top."""
            return any(
                f".{name}." in f".{key}." if "." not in name else f"{key}.".startswith(f"{name}.")
                for name in names
            )

        own = {
            f"the run's {name}": getattr(self, name)
            for name in ("script", "seed", "exact", "weights")
        }
        return {key: text for key, text in self.config.items() if not is_ignored(key)} | own

    def digest(self, ignore: Iterable[str]) -> str:
        """Stored runs rely on this, as it names their folders."""
        return xxhash.xxh3_64_hexdigest(json.dumps(self._facts(ignore), sort_keys=True).encode())

    def differences(self, now: "Identity", ignore: Iterable[str]) -> list[str]:
        old, new = self._facts(ignore), now._facts(ignore)
        if old.get("seed") != new.get("seed"):  # The config's line says it already.
            del old["the run's seed"], new["the run's seed"]
        return changes(old, new)


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A line for each key whose value differs."""
    return [
        f"{key}: {old.get(key, '(not set)')} -> {new.get(key, '(not set)')}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]
