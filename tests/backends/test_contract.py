"""Every backend has all that `backends/protocol/` declares.

The other files in this folder test what each protocol promises, on every backend.
"""

import inspect
import re
import typing
from pathlib import Path

import pytest

from onward import backends
from onward.backends import protocol

MODULES = typing.get_type_hints(protocol.Backend)  # Such as "tensors": Tensors.
MODULES["meshes"] = protocol.Meshes  # Paddle has None there.
OF_OBJECTS = [protocol.KeyValueStore, protocol.Reducer, protocol.Wrapper, protocol.Subgroup]
PROTOCOLS = [*MODULES.values(), *OF_OBJECTS]


def methods(declared):
    functions = inspect.getmembers(declared, inspect.isfunction)
    return {name: function for name, function in functions if not name.startswith("_")}


def parameters(function):
    """As a caller sees them, to whom the name of a positional-only parameter is nothing."""
    return [
        (each.kind, each.default, None if each.kind is each.POSITIONAL_ONLY else each.name)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def assert_meets(implementation, declared):
    assert [name for name in declared.__annotations__ if not hasattr(implementation, name)] == []
    expected = {name: parameters(method) for name, method in methods(declared).items()}
    assert {name: parameters(getattr(implementation, name)) for name in expected} == expected


@pytest.mark.parametrize("module", MODULES)
def test_a_backend_has_every_member_with_the_protocols_parameters(kit, module):
    implementation = getattr(backends.named(kit.name), module)
    if (kit.name, module) == ("paddle", "meshes"):
        assert implementation is None
    else:
        assert_meets(implementation, MODULES[module])


def test_so_have_its_store_its_reducer_and_its_wrapper(kit):
    backend = backends.named(kit.name)
    assert_meets(backend.group.Store, protocol.KeyValueStore)
    assert_meets(backend.sync._Reducer, protocol.Reducer)
    assert_meets(backend.sync._Wrapper, protocol.Wrapper)


def test_numpy_has_every_member_of_tensors():
    assert_meets(backends.arrays, protocol.Tensors)


@pytest.mark.parametrize("declared", PROTOCOLS)
def test_every_method_states_a_promise_and_is_called_by_these_tests(declared):
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    holder = next(
        (name for name in MODULES if MODULES[name] is declared), r"(store|reducer|wrapper|subgroup)"
    )
    for name, method in methods(declared).items():
        assert method.__doc__, name
        assert re.search(rf"\b{holder}\.{name}\(", tests), name
