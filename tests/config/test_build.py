import collections
import fractions
import types

import pytest

import onward
from onward import ConfigError, build


def record(*args, **kwargs):
    return args, kwargs


HERE = {"record": record}


@pytest.mark.parametrize(
    "spec",
    [
        {"type": "record", "a": [{"b": 1}]},
        {"type": "record", "args": {"a": [{"b": 1}]}, "for_the_script": 2},
        {"_target_": "record", "a": [{"b": 1}], "_convert_": "all"},
    ],
)
def test_each_form_calls_with_plain_values(spec):
    args, kwargs = build(onward.Config(spec), 0, within=HERE, c=2)
    assert (args, kwargs) == ((0,), {"a": [{"b": 1}], "c": 2})
    assert (type(kwargs["a"]), type(kwargs["a"][0])) == (list, dict)


def test_nested_targets_are_built_and_nested_types_are_data():
    half = {"_target_": "fractions.Fraction", "_args_": [1, 2]}
    later = {"_target_": "Fraction", "_partial_": True, "denominator": 3}
    spec = {"_target_": "record", "type": "data", "a": [half], "b": {"type": "L2"}, "c": later}
    _, kwargs = build(spec, within=[HERE, fractions])
    assert kwargs.pop("c")(1) == fractions.Fraction(1, 3)
    assert kwargs == {"type": "data", "a": [fractions.Fraction(1, 2)], "b": {"type": "L2"}}


def test_a_list_and_a_tag_are_built(write):
    config = onward.load_config(
        write("a.yaml", "all:\n- !Counter {a: 2}\n- type: abc.Set.__name__.upper")
    )
    assert build(config.all, within=collections) == [collections.Counter(a=2), "SET"]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"type": "Countr"}, "Did you mean `Counter`"),
        ({"type": "fractions.Fractoin"}, "Did you mean `Fraction`"),
        ({"type": "no_such_module.A"}, "`no_such_module` was not found"),
        ({"type": "Counter", "a": 1}, "`a` is given both by `model`"),
        ({"name": "Counter"}, "`model` has no `type`"),
        ({"type": "math.pi"}, "not a class or a function"),
    ],
)
def test_mistakes_are_named(spec, expected):
    with pytest.raises(ConfigError, match=expected):
        build(onward.Config({"model": spec}).model, within=types.SimpleNamespace(Counter=dict), a=2)


def test_the_original_exception_comes_through_with_the_config_key(write, monkeypatch):
    monkeypatch.syspath_prepend(
        write("nets/broken.py", "import a_lacking_dependency").parent.parent
    )
    config = onward.Config(
        {
            "a": {"type": "nets.broken.Net"},
            "b": {"_target_": "builtins.dict", "c": {"_target_": "builtins.int", "_args_": ["x"]}},
        }
    )
    with pytest.raises(ModuleNotFoundError, match="a_lacking_dependency") as caught:
        build(config.a)
    assert "`a` in the config" in caught.value.__notes__[0]
    with pytest.raises(ValueError, match="invalid literal") as caught:
        build(config.b)
    assert "`b.c` in the config" in caught.value.__notes__[0]
