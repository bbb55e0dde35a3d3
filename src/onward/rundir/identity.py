"""What makes two launches the same run."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import xxhash

from onward.config.secrets import Secrets, is_sealed, sealed
from onward.config.write import flat

ALWAYS_IGNORED = ("num_workers", "workers")

# These keys are hashed into the names of run folders, so they must never change.
_SCRIPT, _SEED = "the run's script", "the run's seed"
_EXACT, _WEIGHTS = "the run's exact", "the run's weights"
# Stored runs have lines with this between the old and the new value, and are recognised by it.
_ARROW = " -> "


class Identity(msgspec.Struct, frozen=True):
    script: str
    config: dict[str, str]  # Each dotted key and its value as JSON, without secrets.
    seed: int
    exact: bool
    weights: str | None  # The checksum of the weights that the run started from.

    def facts(self, ignore: Iterable[str]) -> dict[str, Any]:
        """Everything that counts, as one flat mapping."""
        names = [*ALWAYS_IGNORED, *ignore]

        def is_ignored(key: str) -> bool:
            """A bare name counts at any depth, and a dotted one from the top."""
            return any(
                f".{name}." in f".{key}." if "." not in name else f"{key}.".startswith(f"{name}.")
                for name in names
            )

        config = {key: text for key, text in self.config.items() if not is_ignored(key)}
        others = {
            _SCRIPT: self.script,
            _SEED: self.seed,
            _EXACT: self.exact,
            _WEIGHTS: self.weights,
        }
        return config | others

    def digest(self, ignore: Iterable[str]) -> str:
        """The hash in the name of the run's folder."""
        return xxhash.xxh3_64_hexdigest(json.dumps(self.facts(ignore), sort_keys=True).encode())

    def differences(self, now: "Identity", ignore: Iterable[str]) -> list[str]:
        old, new = self.facts(ignore), now.facts(ignore)
        if old.get("seed") != new.get("seed"):  # The config's own `seed` already gets a line.
            del old[_SEED], new[_SEED]
        return differences(old, new)


class ComparedConfig:
    """A launch's config, in the forms in which a run may have it. Each maps dotted keys to JSON.

    Attributes:
        to_store: For `Identity.config`. A value that may be a secret is sealed.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets, self._plain = secrets, _flat(secrets.comparable())
        self._of_format_1 = _flat(secrets.comparable_in_format_1())
        self.to_store = {
            key: text if secrets.scrub(text) == text else sealed(key, text)
            for key, text in self._plain.items()
        }

    def digests(self, identity: Identity, ignore: Iterable[str]) -> list[str]:
        """The hash for a new run's folder, and then any other that a run of format 1 would have."""
        forms = (self._plain, self._of_format_1)
        identities = (msgspec.structs.replace(identity, config=form) for form in forms)
        return list(dict.fromkeys(each.digest(ignore) for each in identities))

    def recognised(self, stored: Identity) -> Identity:
        """A stored identity, with each of this config's values in the form of `to_store`."""

        def restated(key: str, text: str) -> str:
            plain = self._plain.get(key)
            if plain is not None and is_sealed(text) and text == sealed(key, plain):
                return self.to_store[key]
            is_same = plain is not None and text in (plain, self._of_format_1[key])
            return self.to_store[key] if is_same else self._secrets.scrub(text)

        config = {key: restated(key, text) for key, text in stored.config.items()}
        return msgspec.structs.replace(stored, config=config)


def _flat(config: dict[Any, Any]) -> dict[str, str]:
    return flat({key: value for key, value in config.items() if key != "onward"})


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A line such as `lr: 0.1 -> 0.2` for each key whose value differs."""
    return [
        f"{key}: {old.get(key, '(not set)')}{_ARROW}{new.get(key, '(not set)')}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]


def is_difference(change: str) -> bool:
    """Whether one of an attempt's recorded changes came from `differences`."""
    return _ARROW in change
