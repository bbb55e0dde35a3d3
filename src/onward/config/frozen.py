"""`Config`: a finished config, which is read-only and notes what the script reads.

Every public attribute of a `Config` could be one of the user's keys. So what the package needs
from it is in this module's functions, which reach its private attributes.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from onward.config.tree import UNKNOWN, KeyPath, Section, dotted
from onward.errors import ConfigError, nearest

if TYPE_CHECKING:
    from onward.config.invocation import Invocation


class MissingKeyError(ConfigError, KeyError, AttributeError):
    """The config has no such key. The other bases make `get`, `getattr` and `hasattr` work."""

    __str__ = ConfigError.__str__


class ReadOnlyError(ConfigError, TypeError, AttributeError):
    """The script tried to change a config in place."""


def _read_only(*_: Any, **__: Any) -> NoReturn:
    raise ReadOnlyError(
        "A config is read-only, so that the stored config is the one that ran. "
        "Make a changed copy with `onward.merge(config, {...})` or `config.to_dict()`."
    )


class _Items(list[Any]):
    """A read-only list inside a config. Copying or pickling it gives a plain list."""

    append = extend = insert = remove = pop = clear = sort = reverse = _read_only
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _read_only

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class Config(Mapping[Any, Any]):
    """A read-only mapping whose keys are also attributes.

    Nested mappings are `Config`s too, and nested lists are read-only. A key that shares its name
    with a method, such as `items`, is read with brackets. To change a value, make a copy with
    `merge` or `to_dict`. A config that is printed shows `???` in place of each secret.

    Args:
        values: Any mapping. Its nested mappings and lists are copied.

    Raises:
        ConfigError: On a change, or on reading a key that is missing. The error for a missing key
            is also a `KeyError` and an `AttributeError`, so `get` and `hasattr` work as usual.

    Examples:
        >>> config = Config({"optimizer": {"lr": 0.1}})
        >>> config.optimizer.lr, dict(**config.optimizer)
        (0.1, {'lr': 0.1})
    """

    _tree: Section
    _path: KeyPath
    _root: Section  # The whole config, whose secrets may also stand in this part of it.
    _read: dict[Any, Any]

    def __init__(
        self,
        values: Mapping[Any, Any] | None = None,
        _path: KeyPath = (),
        _root: Section | None = None,
    ) -> None:
        tree = values if isinstance(values, Section) else tree_of(values or {})
        self.__dict__.update(_tree=tree, _path=_path, _root=_root or tree, _read={})

    def __getitem__(self, key: Any) -> Any:
        if key not in self._read:
            if key not in self._tree:
                name = dotted((*self._path, key))
                raise MissingKeyError(f"The config has no `{name}`.{nearest(key, self._tree)}")
            self._read[key] = _frozen(self._tree[key], (*self._path, key), self._root)
        return self._read[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = self.__dict__[name] = self[name]  # Later reads skip `__getattr__`.
        return value

    __setattr__ = __delattr__ = __setitem__ = __delitem__ = _read_only

    def __contains__(self, key: object) -> bool:
        return key in self._tree

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tree)

    def __len__(self) -> int:
        return len(self._tree)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(key for key in self._tree if isinstance(key, str))]

    def __repr__(self) -> str:
        from onward.config.secrets import Secrets  # Loading a config does not need its patterns.

        return f"Config({Secrets(self._root).shown(self._tree, self._path)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (self.to_dict(), self._path)

    def to_dict(self) -> dict[Any, Any]:
        """Make a deep copy that can be changed. Every key then counts as read by the script.

        Returns:
            The config as plain dicts and lists.

        Examples:
            >>> Config({"model": {"sizes": [64, 10]}}).to_dict()
            {'model': {'sizes': [64, 10]}}
        """
        return {key: thawed(self[key]) for key in self._tree}


def _frozen(node: Any, path: KeyPath, root: Section) -> Any:
    if isinstance(node, Section):
        return Config(node, path, root)
    if isinstance(node, list):
        return _Items(_frozen(item, (*path, i), root) for i, item in enumerate(node))
    return node


def thawed(value: Any) -> Any:
    """A deep copy of `value` in which all mappings are dicts and all lists are lists."""
    if isinstance(value, Mapping):
        return {key: thawed(item) for key, item in value.items()}
    return [thawed(item) for item in value] if is_list(value) else value


def is_list(value: Any) -> bool:
    return isinstance(value, list) or type(value).__name__ == "ListConfig"  # From OmegaConf.


def tree_of(value: Any) -> Any:
    """Convert any mapping to sections. A `Config` gives its own tree, and no key counts as read."""
    if isinstance(value, Config):
        return value._tree  # noqa: SLF001  See the module's docstring.
    if isinstance(value, Mapping):
        section = Section()
        for key, item in value.items():
            section.put(key, tree_of(item), UNKNOWN)
        return section
    return [tree_of(item) for item in value] if is_list(value) else value


def path_of(value: Any) -> KeyPath:
    """Return the keys that lead to a section from the top of its config."""
    if isinstance(value, Config):
        return value._path  # noqa: SLF001  See the module's docstring.
    return ()


def was_read(config: Config, path: KeyPath) -> bool:
    """Whether the script has read the value at `path`. A value that is gone counts as read."""
    node: Any = config
    for key in path:
        if isinstance(node, Config):
            if key not in node._read:  # noqa: SLF001  See the module's docstring.
                return key not in node
        elif not isinstance(node, list) or key >= len(node):
            break
        node = node[key]
    return True


def attach_invocation(config: Config, invocation: "Invocation") -> None:
    """Keep the call of `parse_args` that gave `config` with it, for as long as it lives."""
    vars(config)["_invocation"] = invocation


def attached_invocation(value: Any) -> "Invocation | None":
    return vars(value).get("_invocation") if isinstance(value, Config) else None
