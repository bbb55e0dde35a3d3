"""How a secret is recognised: by the name that it stands under, or by its own form.

A *secret* is hidden, and is no part of a run's identity. A pattern that may also match an ordinary
value must not merge runs. It belongs in `may_be_secret`, whose values are hidden and still count.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from onward.config.tree import MISSING, KeyPath

SHORTEST = 6  # A shorter secret is hidden under its own key, but not searched for elsewhere.

_NAMES_OF_FORMAT_1 = (
    r"secrets?|passwords?|passwd|passphrase|credentials?|authorization|apikey|db_pwd"
    r"|(?:api|access|secret|private|auth|wandb|openai|anthropic|license|account)_keys?(?:_id)?"
    r"|(?:hf|hub|huggingface|api|access|auth|bearer|session|refresh|secret|github|gh|gitlab"
    r"|wandb|neptune|slack|bot)_token"
)
_NAMES = _NAMES_OF_FORMAT_1 + (
    r"|webhook(?:_url)?|pgpassword|(?:db|database|mysql|postgres|pg|redis|mongo|smtp|e?mail|s?ftp"
    r"|ssh|proxy|admin|root|user|login|auth)_pass"
)
_ORDINARY_PASS = re.compile(
    r"(?:^|_)(?:low|high|band|all|forward|backward|first|second|last|final|single|multi|one|two)_pass"
)

# In each pattern for text, the last group that matches is the secret.
_IN_URL = (
    r"(?i:://[^/\s:@]*:(?!\d+/)([^\s'\"]+)@|https?://([^/\s:@]+)@"
    r"|[?&](?:[\w-]*(?:token|signature|credential|password|secret)|api[_-]?key|key|sig)"
    r"=([^&\s'\"]+))"
)
_IN_ANY_TEXT = (
    r"(?i:authorization)['\"]?[:=] *['\"]?(?i:bearer|basic|token) +([\w.~+/=-]+)"
    r"|\bBearer +((?=\S*\d)[\w.~+/=-]{16,})"
    r"|\b(?:AccountKey|SharedAccessKey|SharedAccessSignature)=([^;\s'\"${}]+)"
    r"|(?:hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/|\.webhook\.office\.com/"
    r"|api\.telegram\.org/bot|/open-apis/bot/v2/hook/)([\w@:/-]+)"
    r"|(?<![\w-])(hf_[A-Za-z0-9]{30,}|sk-(?=[\w-]{0,80}?[A-Za-z0-9]{20})[\w-]+|gh[pousr]_\w{36,}"
    r"|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[abprs]-[\w-]{20,}|A[KS]IA[0-9A-Z]{16}|AIza[\w-]{35}"
    r"|wandb_v1_\w{20,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)"
    r"|PRIVATE KEY-----(?:\s|\\n)*([\w+/=][\w+/=\s\\]*)"
)

ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{1,80})["']?[ \t]*[:=][ \t]*["']?([^\s"',{}\[\]]+)""")
# In Python: `password: str = "a"`, `"password": "a"` or `password = os.getenv("NAME", "a")`.
LITERAL = re.compile(
    r"""(?<![\w-])([\w-]{1,80})["']?\]?(?:: ?str[\w |]*)?[ \t]*[:=][ \t]*"""
    r"""(?:[\w.]*(?:environ\.get|getenv)\(["']\w+["'], *)?["']([^\n"'{}]+)(?=["'])"""
)
LOGIN = re.compile(r"""login\(\s*(?:\w*(?:key|token)\s*=\s*)?["']([^\s"'{}]{12,})["']""")
DEFAULT = re.compile(r"""\$\{oc\.env:\w+, *["']?([^"'${}]+)["']?\}""")

# Any other `*_token` is a word of a vocabulary, such as `pad_token`, unless it looks like this.
_UNLIKE_A_WORD = re.compile(r"(?=.*[0-9].*[0-9]|.*[A-Z]{2}[a-z])[\w./+=:-]{16,}", re.ASCII)
_LONG_RUN = re.compile(r"[A-Za-z0-9+]{16,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TELLING = re.compile(r"(?i)(?<![a-z])(?:key|token|secret|password|login)(?![a-z])")


class Patterns(NamedTuple):
    names: re.Pattern[str]
    in_text: re.Pattern[str]

    def is_secret(self, key: Any, value: Any) -> bool:
        """Whether `value` is a secret because it stands under `key`."""
        if not isinstance(key, str) or type(value) not in (str, int) or value in ("", MISSING):
            return False
        if self.names.search(name := _normal(key)):  # A number is a secret only as a password.
            return isinstance(value, str) or ("pass" in name and not name.endswith("_pass"))
        if name == "pwd":  # Also the shell's name for the working folder.
            return key != "PWD" and "/" not in str(value)
        if name == "token":
            return isinstance(value, str) and len(value) >= SHORTEST and value[0] not in "<["
        return name.endswith("_token") and bool(_UNLIKE_A_WORD.fullmatch(str(value)))

    def is_secret_at(self, path: KeyPath, value: Any) -> bool:
        joined = "_".join(map(str, path[-2:]))  # `wandb.key` counts as `wandb_key`.
        return any(self.is_secret(key, value) for key in (*path, joined))

    def found_in(self, text: str) -> Iterator[str]:
        return (match[match.lastindex or 0] for match in self.in_text.finditer(text))

    def hide_in(self, text: str) -> str:
        return self.in_text.sub(hide_last_group, text)


PATTERNS = Patterns(re.compile(rf"(?:^|_)(?:{_NAMES})$"), re.compile(f"{_IN_URL}|{_IN_ANY_TEXT}"))
# The folders of runs in format 1 are named by what these leave of a config, so they never change.
OF_FORMAT_1 = Patterns(re.compile(rf"(?:^|_)(?:{_NAMES_OF_FORMAT_1})$"), re.compile(_IN_URL))


def may_be_secret(key: Any, value: Any) -> bool:
    """Whether the value of a name such as `server_pass` or `storage_key` could be a secret."""
    if not isinstance(key, str) or type(value) is not str or len(value) < SHORTEST:
        return False
    words = (name := _normal(key)).split("_")
    last = words[-1]
    if last in ("pass", "pw", "pwd") and key not in ("PWD", "OLDPWD"):
        return not (_ORDINARY_PASS.search(name) or re.fullmatch(r"[\d.]+(e[-+]?\d+)?", value))
    is_telling = last in ("key", "auth", "pat", "cookie") or words[0] in ("keys", "tokens")
    return is_telling and looks_random(value)


def is_distinctive(secret: str) -> bool:
    """Whether a secret would not occur in other text by chance, as `postgres` or `123456` may."""
    return len(secret) >= 16 or not (secret.isalpha() or secret.isdigit())


def hide_in_telling_lines(source: str) -> str:
    """Hide whatever looks random on a line of code that speaks of a key, a token or a login."""

    def hide(match: re.Match[str]) -> str:
        return MISSING if looks_random(match[0]) else match[0]

    lines = source.splitlines(keepends=True)
    return "".join(_LONG_RUN.sub(hide, x) if _TELLING.search(x) else x for x in lines)


def looks_random(text: str) -> bool:
    """Whether no name, word or path would be equal to this text by chance."""
    return any(not (run.isalpha() or run.isdigit()) for run in _LONG_RUN.findall(text))


def hide_last_group(match: re.Match[str]) -> str:
    start, end = (at - match.start() for at in match.span(match.lastindex or 0))
    return match[0][:start] + MISSING + match[0][end:]


def _normal(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", key).lower()
