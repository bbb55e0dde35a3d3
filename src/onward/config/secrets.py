"""Finding the secrets in a config, and keeping them out of whatever is stored or shown."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from onward.config.tree import MISSING, UNKNOWN, KeyPath, Origin, Section, dotted, leaves
from onward.config.write import Placeholder

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:secrets?|passwords?|passwd|passphrase|credentials?|authorization|apikey|db_pwd"
    r"|(?:api|access|secret|private|auth|wandb|openai|anthropic|license|account)_keys?(?:_id)?"
    r"|(?:hf|hub|huggingface|api|access|auth|bearer|session|refresh|secret|github|gh|gitlab"
    r"|wandb|neptune|slack|bot)_token)$"
)
# Any other `*_token` is a word of a vocabulary, such as `pad_token`, unless it looks like a key.
_LOOKS_RANDOM = re.compile(r"(?=.*[0-9].*[0-9]|.*[A-Z]{2}[a-z])[\w./+=:-]{16,}", re.ASCII)
_IN_URL = re.compile(
    r"://[^/\s:@]*:(?!\d+/)([^\s'\"]+)@|https?://([^/\s:@]+)@"
    r"|[?&](?:[\w-]*(?:token|signature|credential|password|secret)|api[_-]?key|key|sig)=([^&\s'\"]+)",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{1,80})["']?[ \t]*[:=][ \t]*["']?([^\s"',{}\[\]]+)""")
# In Python: `password: str = "a"`, `"password": "a"` or `password = os.getenv("NAME", "a")`.
_LITERAL = re.compile(
    r"""(?<![\w-])([\w-]{1,80})["']?\]?(?:: ?str[\w |]*)?[ \t]*[:=][ \t]*"""
    r"""(?:[\w.]*(?:environ\.get|getenv)\(["']\w+["'], *)?["']([^\n"'{}]+)(?=["'])"""
)
_DEFAULT = re.compile(r"""\$\{oc\.env:\w+, *["']?([^"'${}]+)["']?\}""")
_SHORTEST = 6  # A shorter secret is hidden under its own key, but not searched for elsewhere.


def is_secret(key: Any, value: Any) -> bool:
    """Whether `value` is a secret because it stands under `key`."""
    if not isinstance(key, str) or type(value) not in (str, int) or value in ("", MISSING):
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", key).lower()
    if _SECRET_NAME.search(name):  # A number is a secret only as a password.
        return isinstance(value, str) or "pass" in name
    if name == "pwd":  # Also the shell's name for the working folder.
        return key != "PWD" and "/" not in str(value)
    if name == "token":
        return isinstance(value, str) and len(value) >= _SHORTEST and value[0] not in "<["
    return name.endswith("_token") and bool(_LOOKS_RANDOM.fullmatch(str(value)))


class Secrets:
    """The secrets of one config, and of the environment that it may have taken them from."""

    def __init__(self, tree: Section, known: Iterable[str] = ()) -> None:
        """Find the secrets in `tree`. Those in `known` are hidden too, under any key."""
        self._tree = tree
        in_environment = {value for name, value in os.environ.items() if is_secret(name, value)}
        self._in_config: set[str] = set(known)
        for path, value, origin in leaves(tree):
            if _under_secret_key(path, value):
                self._in_config.add(str(value))
                self._in_config.update(set(_DEFAULT.findall(origin.text or "")) - {"null"})
            elif isinstance(value, str):
                self._in_config.update(
                    match[match.lastindex or 0] for match in _IN_URL.finditer(value)
                )
                pairs = _ASSIGNMENT.findall(value) if "=" in value else ()
                self._in_config.update(text for name, text in pairs if is_secret(name, text))
        long = [text for text in in_environment | self._in_config if len(text) >= _SHORTEST]
        self._searched = sorted(long, key=len, reverse=True)

    @property
    def in_config(self) -> frozenset[str]:
        """The secret values of the config, without those that only the environment has."""
        return frozenset(self._in_config)

    def scrub(self, text: str) -> str:
        """Replace each known secret in `text` with `???`, and the credentials in any URL."""
        for secret in self._searched:
            text = text.replace(secret, MISSING)
        return _IN_URL.sub(_hide_last_group, text) if "://" in text else text

    def scrub_assignments(self, text: str, *, source: bool = False) -> str:
        """Scrub `text`, and also hide whatever follows a name such as `password:`.

        This finds a secret that a file holds but the run never saw, because it was overridden. If
        `text` is Python `source`, only a quoted string counts as a value.
        """

        def hide(match: re.Match[str]) -> str:
            secret = is_secret(match[1], match[2]) and match[2] != "$"
            return _hide_last_group(match) if secret else match[0]

        return (_LITERAL if source else _ASSIGNMENT).sub(hide, self.scrub(text))

    def scrub_command(self, words: list[str]) -> list[str]:
        """Scrub a command line, in which a secret may follow `key=` or `--key`."""
        scrubbed = []
        for before, word in zip(["", *words], words, strict=False):
            key, equals, value = word.partition("=")
            if equals and _under_secret_key(tuple(key.lstrip("+-").split(".")), value):
                word = word if "${" in value and self.scrub(word) == word else f"{key}={MISSING}"
            elif before.startswith("--") and "=" not in before and is_secret(before[2:], word):
                word = MISSING
            scrubbed.append(self.scrub_assignments(word))
        return scrubbed

    def storable(self) -> dict[Any, Any]:
        """The config with each secret replaced by the reference that gave it, or else `???`."""

        def leaf(path: KeyPath, value: Any, origin: Origin) -> Any:
            if self._hidden(path, value, origin) == value:
                return value
            reference = origin.text or ""
            # A reference may hold the secret itself, as in `${oc.env:KEY,the-secret}`.
            safe = "${" in reference and not any(
                secret in re.sub(r"\$\{(oc\.env:)?[\w.]+\}", "", reference)
                for secret in (*self._in_config, *self._searched)
            )
            return Placeholder(reference if safe else MISSING)

        stored: dict[Any, Any] = _mapped(self._tree, (), UNKNOWN, leaf)
        return stored

    def hidden_keys(self) -> list[str]:
        """Return the dotted keys whose values are hidden, wholly or in part."""
        hidden = (
            (path, value, origin)
            for path, value, origin in leaves(self._tree)
            if isinstance(value, str | int)
        )
        return [
            dotted(path)
            for path, value, origin in hidden
            if self._hidden(path, value, origin) != value
        ]

    def references(self, written: Sequence[tuple[KeyPath, str]]) -> list[tuple[KeyPath, str]]:
        """Select the references that can be stored: those to other keys that hold no secret."""
        return [
            (path, text)
            for path, text in written
            if ":" not in "".join(re.findall(r"\$\{[^}]*", text))
            if self.scrub(text) == text and not _under_secret_key(path, text)
        ]

    def comparable(self) -> dict[Any, Any]:
        """The config with `???` for the secret parts, so that changing a secret changes nothing."""
        hidden: dict[Any, Any] = _mapped(self._tree, (), UNKNOWN, self._hidden)
        return hidden

    def _hidden(self, path: KeyPath, value: Any, origin: Origin) -> Any:
        if _under_secret_key(path, value):
            return MISSING
        if not isinstance(value, str):
            return value
        value = self.scrub(value)
        for name in re.findall(r"\$\{(?:oc\.env:)?([\w.]+)", origin.text or ""):
            for secret in sorted(self._in_config):  # A reference may bring in a short secret.
                if _under_secret_key(tuple(name.split(".")), secret):
                    value = value.replace(secret, MISSING)
        return value


def _under_secret_key(path: KeyPath, value: Any) -> bool:
    joined = "_".join(map(str, path[-2:]))  # `wandb.key` counts as `wandb_key`.
    return any(is_secret(key, value) for key in (*path, joined))


def _hide_last_group(match: re.Match[str]) -> str:
    start, end = (at - match.start() for at in match.span(match.lastindex or 0))
    return match[0][:start] + MISSING + match[0][end:]


def _mapped(
    node: Any, path: KeyPath, origin: Origin, leaf: Callable[[KeyPath, Any, Origin], Any]
) -> Any:
    if isinstance(node, Section):
        return {k: _mapped(v, (*path, k), node.origins[k], leaf) for k, v in node.items()}
    if isinstance(node, list):
        return [_mapped(item, (*path, i), UNKNOWN, leaf) for i, item in enumerate(node)]
    return node if not isinstance(node, str | int) else leaf(path, node, origin)
