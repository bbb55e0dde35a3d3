"""What makes two launches the same run."""

import dataclasses
import json
from collections.abc import Iterable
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
        return [
            f"{key}: {old.get(key, '(not set)')} -> {new.get(key, '(not set)')}"
            for key in {**old, **new}
            if old.get(key) != new.get(key)
            and not (key == "the run's seed" and old.get("seed") != new.get("seed"))
        ]
