"""`Config`: a finished config, read-only, which notes what the script reads."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from onward.config.tree import UNKNOWN, KeyPath, Section, dotted
from onward.errors import ConfigError, nearest


class MissingKeyError(ConfigError, KeyError, AttributeError):
    """The config has no such key. `get`, `getattr` and `hasattr` treat it as they should."""

    __str__ = ConfigError.__str__


class ReadOnlyError(ConfigError, TypeError, AttributeError):
    """A config was changed in place."""


def _read_only(*_: Any, **__: Any) -> NoReturn:
    raise ReadOnlyError(
        "A config is read-only, so that the stored one is the one that ran. "
        "Make a changed copy with `onward.merge(config, {...})` or `config.to_dict()`."
    )


class _Items(list[Any]):
    """A list inside a config."""

    append = extend = insert = remove = pop = clear = sort = reverse = _read_only
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _read_only

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class Config(Mapping[Any, Any]):
    """A read-only mapping whose keys are also attributes.

    A key that shares its name with a method, such as `items`, is read with brackets.

    Examples:
        >>> config = Config({"optimizer": {"lr": 0.1}})
        >>> config.optimizer.lr, dict(**config.optimizer)
        (0.1, {'lr': 0.1})
    """

    _tree: Section
    _path: KeyPath
    _read: dict[Any, Any]

    def __init__(self, values: Mapping[Any, Any] | None = None, _path: KeyPath = ()) -> None:
        tree = values if isinstance(values, Section) else tree_of(values or {})
        self.__dict__.update(_tree=tree, _path=_path, _read={})

    def __getitem__(self, key: Any) -> Any:
        if key not in self._read:
            if key not in self._tree:
                name = dotted((*self._path, key))
                raise MissingKeyError(f"The config has no `{name}`.{nearest(key, self._tree)}")
            self._read[key] = _frozen(self._tree[key], (*self._path, key))
        return self._read[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = self.__dict__[name] = self[name]  # The next read is an ordinary attribute's.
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
        return f"Config({self._tree!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (self.to_dict(), self._path)

    def to_dict(self) -> dict[Any, Any]:
        """A deep copy made of plain dicts and lists."""
        return {key: thawed(self[key]) for key in self._tree}


def _frozen(node: Any, path: KeyPath) -> Any:
    if isinstance(node, Section):
        return Config(node, path)
    if isinstance(node, list):
        return _Items(_frozen(item, (*path, i)) for i, item in enumerate(node))
    return node


def thawed(value: Any) -> Any:
    """A deep copy of `value` in which all mappings are dicts and all lists are lists."""
    if isinstance(value, Mapping):
        return {key: thawed(item) for key, item in value.items()}
    return [thawed(item) for item in value] if is_list(value) else value


def is_list(value: Any) -> bool:
    return isinstance(value, list) or type(value).__name__ == "ListConfig"  # OmegaConf's


def tree_of(value: Any) -> Any:
    """Any mapping as sections. A `Config` keeps its origins, and is not marked as read."""
    if isinstance(value, Config):
        return value._tree
    if isinstance(value, Mapping):
        section = Section()
        for key, item in value.items():
            section.put(key, tree_of(item), UNKNOWN)
        return section
    return [tree_of(item) for item in value] if is_list(value) else value


def path_of(value: Any) -> KeyPath:
    """Where a section stands in the config that it came from."""
    return value._path if isinstance(value, Config) else ()


def was_read(config: Config, path: KeyPath) -> bool:
    """Whether the script has asked for the value at `path`."""
    node: Any = config
    for key in path:
        if isinstance(node, Config):
            if key not in node._read:
                return key not in node
        elif not isinstance(node, list) or key >= len(node):
            break
        node = node[key]
    return True
