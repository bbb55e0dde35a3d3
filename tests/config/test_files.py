"""Reading config files: values, inheritance, references and limits."""

import json
import math
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import onward
from onward import ConfigError, load_config
from onward.config.write import to_yaml

VALUES = [
    *[("1e-4", 0.0001), ("010", 10), ("1:30", "1:30"), ("55_000", 55000), ("None", None)],
    *[("(0.9, 0.999)", [0.9, 0.999]), ('"1e-4"', "1e-4"), ("none", "none"), ("0.", 0.0)],
    *[("('a)', \"b\",)", ["a)", "b"]), ("((1, 2), (3,))", [[1, 2], [3]]), ("(text)", "(text)")],
    *[("-.inf", -math.inf), ("0x1F", 31), ("2022-03-12", "2022-03-12"), ("TRUE", True)],
    *[("[1e3, None]", [1000.0, None]), ("1.2.3", "1.2.3"), ("'no'", "no"), ("y", "y")],
]


def refusal(*arguments):
    with pytest.raises(ConfigError) as caught:
        load_config(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("text", "value"), VALUES)
def test_a_value_is_the_same_in_a_file_in_an_override_and_after_saving(write, text, value):
    in_file = load_config(write("a.yaml", f"x: {text}")).to_dict()
    overridden = load_config(write("b.yaml", "x: null"), [f"x={text}"]).to_dict()
    saved = load_config(write("c.yaml", to_yaml(in_file))).to_dict()
    assert repr(in_file) == repr(overridden) == repr(saved) == repr({"x": value})


def test_yes_and_no_need_something_to_settle_them(write):
    assert "a.yaml:2: `amp` is `no`" in refusal(write("a.yaml", "lr: 1\namp: no"))
    assert "Write false, or put it in quotes" in refusal(write("a.yaml", "save: [off]"))
    write("base.yaml", "amp: true\ncountry: se")
    child = write("child.yaml", "_base_: base.yaml\namp: no\ncountry: no\non: 1")
    assert load_config(child) == {"amp": False, "country": "no", "on": 1}
    assert load_config("base.yaml", ["amp=off", "country=off"]) == {"amp": False, "country": "off"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "o:\n  lr: 0.1\n\n  lr: {}"),
        ("a.json", '{{"o":\n {{"lr": 0.1,\n"s": "a\\":",\n"lr": {}}}}}'),
    ],
)
def test_a_repeated_key_must_repeat_its_value(write, name, text):
    message = refusal(write(name, text.format(0.01)))
    assert f"{name}:4: `o.lr` is set twice (0.1 on line 2, 0.01 here)" in message
    assert load_config(write(name, text.format(0.1))).o.lr == 0.1


def test_anchors_merge_and_are_not_shared(write):
    path = write("a.yaml", "a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: *a")
    expected = {"a": {"x": 9, "y": 2}, "b": {"x": 1, "y": 3}, "c": {"x": 1, "y": 2}}
    assert load_config(path, ["a.x=9"]) == expected


@pytest.mark.parametrize("key", ["_base_", "_BASE_", "BASE"])
def test_bases_are_relative_to_their_file_and_work_in_any_mapping(write, key):
    write("parts/net.json", '{"depth": 18, "head": {"classes": 10}}')
    write("parts/root.toml", "epochs = 3\n[model]\nwidth = 2")
    text = f"{key}: [../parts/root.toml]\nmodel:\n  {key}: ../parts/net.json\n  depth: 50\n"
    config = load_config(write("runs/a.yaml", text + f"all:\n- {key}: ../parts/net.json"))
    assert config.model == {"width": 2, "depth": 50, "head": {"classes": 10}}
    assert (config.epochs, config.all[0].depth) == (3, 18)


def test_base_is_also_an_ordinary_word(write):
    assert load_config(write("a.yaml", "BASE: ['']\nM: {BASE: resnet}")) == {
        "M": {"BASE": "resnet"}
    }


@pytest.mark.parametrize("order", ["[b.yaml, c.yaml]", "[c.yaml, b.yaml]", "[b.yaml, a.yaml]"])
def test_in_a_diamond_the_one_change_wins(write, order):
    write("a.yaml", "x: a\ny: a")
    write("b.yaml", "_base_: a.yaml\nx: b")
    write("c.yaml", "_base_: ./a.yaml")
    assert load_config(write("d.yaml", f"_base_: {order}")) == {"x": "b", "y": "a"}


def test_delete_and_another_class_replace_a_mapping(write):
    write("a.yaml", "o: {momentum: 0.9}\nd: !Coco {crowd: 1}\ne: !Coco {crowd: 1}")
    text = "_base_: a.yaml\no: {_delete_: true, eps: 1}\nd: !Voc {year: 7}\ne: !Coco {year: 7}"
    assert load_config(write("b.yaml", text)) == {
        "o": {"eps": 1},
        "d": {"_target_": "Voc", "year": 7},
        "e": {"_target_": "Coco", "crowd": 1, "year": 7},
    }


def test_references_resolve_after_all_merging(write):
    write("a.yaml", "root: /a\ntrain: ${root}/train")
    child = write("b.yaml", "_base_: a.yaml\nroot: /b")
    assert load_config(child).train == "/b/train"
    assert load_config(child, ["root=/c"]).train == "/c/train"


@pytest.mark.parametrize(
    "text",
    [
        *("${a.n}", "${a}", "x${a.n}y${a.list[1]}", "${a.list.0}", "${.other}", "${..a.n}"),
        *("${a.${a.key}}", r"\${a.n}", r"\\${a.n}", "${alias.n}", "{${a.n}}", "${a.n}${a.n}"),
        *("${oc.env:SET}", "${oc.env:UNSET,7}", "${oc.env:UNSET,null}", "${oc.env:UNSET,'a, b'}"),
        *("${oc.env:UNSET,${a.key}}/x", "${ a.n }", "$a}", "${a.none}"),
    ],
)
def test_references_mean_what_they_do_in_omegaconf(write, monkeypatch, text):
    monkeypatch.setenv("SET", "${not} 1")
    a = {"n": 3, "list": [4, 5], "key": "n", "none": None}
    tree = {"a": a, "alias": "${a}", "b": {"other": 1.5, "x": text}}
    expected = OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
    assert load_config(write("a.json", json.dumps(tree))).to_dict() == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.yaml", "a: 1\nb: ???", "a.yaml:2: `b` is `???` and must be given"),
        ("a.yaml", "lr: 1\nb: ${lrr}", "a.yaml:2: `b` refers to `lrr`"),
        ("a.yaml", "a: ${b}\nb: ${a}", "a -> b -> a"),
        ("a.yaml", "a: {b: '${a}'}", "circle"),
        ("a.yaml", "a: ${oc.env:UNSET}", "needs the environment variable UNSET"),
        ("a.yaml", "a: ${now:%Y}", "the resolver `now`"),
        ("a.yaml", "a: ${b", "with no `}`"),
        ("a.yaml", "_base_: a.yaml", "a.yaml -> a.yaml"),
        ("a.yaml", "\n_base_: b.yaml", "a.yaml:2: cannot read b.yaml"),
        ("a.yaml", "\na: !!python/object/apply:os.mkdir [made]", "a.yaml:2: the tag `!!python"),
        ("a.yaml", "a: !!python/name:os.system", "would run Python code"),
        ("a.yaml", "a: !include b.yaml", "`_base_` includes another file"),
        ("a.yaml", "defaults:\n- _self_\n- data: mnist", "Compose the config with Hydra"),
        ("a.yaml", "a: &a [*a]", "has no finished `&a`"),
        ("a.yaml", "a:\n\tb: 1", "a.yaml:2: not valid YAML"),
        ("a.yaml", "a: [(1, 2), (3, 4)]", "Write it with []"),
        ("a.yaml", "a: 1\n---\na: 2", "a second document"),
        ("a.yaml", "a: {b:1}", "Put a space after the colon"),
        ("a.yaml", "a:\n\xa0\xa0b: 1", "a.yaml:2: this line has a no-break space"),
        ("a.yaml", "- 1", "not a mapping"),
        ("a.yaml", "a: 1".encode("utf-16"), "not UTF-8"),
        ("a.json", '{\n"a": 1,\n}', "not valid JSON"),
        ("a.toml", "a = 1\nb = ", "not valid TOML"),
        ("a.toml", '[[a]]\nx = """\ny = 1"""\n[[a]]\n[a.b]\ny = "???"', "a.toml:6: `a.1.b.y`"),
        ("a.py", "a = 1", "must end in .yaml"),
    ],
)
def test_a_bad_file_gets_one_line_that_says_where_and_why(write, name, text, expected):
    assert expected in refusal(write(name, text))
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.yaml", "a:\n  b: é\n"), ("a.json", '{"a":\n{"b": "é"}}\n'), ("a.toml", '[a]\nb = "é"\n')],
)
def test_a_file_as_windows_saves_it_reads_the_same(write, name, text):
    saved = ("\n" + text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig")
    assert load_config(write(name.upper(), saved)) == {"a": {"b": "é"}}


def multiplying(item):
    return "l0: &l0 [x]\n" + "".join(f"l{n + 1}: &l{n + 1} {item(n)}\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("a.yaml", multiplying(lambda n: f"[{', '.join([f'*l{n}'] * 9)}]"), "500,000 values"),
        ("a.yaml", multiplying(lambda n: json.dumps([f"${{l{n}}}"] * 9)), "500,000 values"),
        ("a.yaml", multiplying(lambda n: f"${{l{n}}}" * 9), "16 MiB of text"),
        ("a.yaml", "a: " + "[" * 100_000, "64 levels"),
        ("a.yaml", "a: " + "(" * 100_000 + "," + ")" * 100_000, "64 levels"),
        ("a.yaml", "".join(f"k{n}: ${{k{n + 1}}}\n" for n in range(2000)), "64 levels"),
        ("a.json", '{"a":' * 100_000, "64 levels"),
        ("a.toml", "a = " + "[" * 100_000, "64 levels"),
        ("a.toml", "a" + ".a" * 500 + " = 1", "64 levels"),
        ("a.toml", "a" + ".a" * 100_000 + " = 1", "a.toml:1: nested more than 64 levels"),
        ("a.toml", "\n[a" + ' . "a"' * 100_000 + "]", "a.toml:2: nested more than 64 levels"),
        ("a.toml", "b = {a" + ".a" * 100_000 + " = 1}", "64 levels"),
        ("a.yaml", "#" * 17_000_000, "over 16 MiB"),
    ],
    ids=range(13),
)
def test_a_file_past_a_limit_is_refused(write, name, text, limit):
    assert limit in refusal(write(name, text))


def test_dots_in_the_text_and_comments_of_a_toml_file_are_no_nesting(write):
    dots = "a." * 100
    path = write("a.toml", f'a = "{dots}" # {dots}\nb = """\n{dots}"""\nc = [{"1.5, " * 100}]')
    assert onward.load_config(path) == {"a": dots, "b": dots, "c": [1.5] * 100}


def test_files_that_multiply_each_other_are_refused(write):
    for n in range(30):
        write(f"{n}.yaml", f"a: {{_base_: {n + 1}.yaml}}\nb: {{_base_: {n + 1}.yaml}}")
    write("30.yaml", "")
    assert "more than 1,000 files" in refusal("0.yaml")


tricky = [
    "???",
    "${a}",
    "\\${",
    "no",
    "1e-4",
    "(1, 2)",
    "_base_",
    "defaults",
    "<<",
    "None",
    " a",
    "@a.yaml",
]
texts = st.text() | st.sampled_from(tricky)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts
trees = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(texts | st.integers(), inner)
)


@given(st.dictionaries(texts, trees))
def test_any_config_survives_saving_and_loading(write, tree):
    assert repr(load_config(write("a.yaml", to_yaml(tree))).to_dict()) == repr(tree)


words = st.from_regex(r"[a-z][a-z0-9_/.]{0,8}", fullmatch=True)
words = words.filter(lambda word: word not in ("no", "on", "off", "yes", "null", "true", "false"))
kinds = [
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    words,
    st.lists(st.integers() | words),
]


@given(st.one_of(*(st.tuples(kind, kind) for kind in kinds)), st.booleans())
def test_an_override_equals_the_same_edit_in_the_file(write, values, in_list):
    old, new = (to_yaml({"x": value})[3:].strip() for value in values)
    text = "a:\n  {} b: {{}}\n    c: 1\nd: ${{{{a}}}}".format("-" if in_list else " ")
    overridden = load_config(write("a.yaml", text.format(old)), [f"a.{'0.' * in_list}b={new}"])
    assert repr(overridden) == repr(load_config(write("b.yaml", text.format(new))))


def test_a_config_is_a_read_only_mapping():
    config = onward.Config({"optimizer": {"lr": 0.1}, "items": [{"a": 1}]})
    assert dict(**config.optimizer) == {"lr": 0.1}
    assert config["items"][0].a == 1
    assert config.get("absent", 5) == getattr(config, "absent", 5) == 5
    assert pickle.loads(pickle.dumps(config)) == config
    with pytest.raises(AttributeError, match="no `optimizer.lrr`. Did you mean `lr`"):
        config.optimizer.lrr  # noqa: B018
    for change in (lambda: setattr(config, "a", 1), lambda: config["items"].append(1)):
        with pytest.raises(ConfigError, match="read-only"):
            change()


def test_merge_and_fill_make_new_mappings():
    a, b = {"x": {"p": [1], "q": 1}}, {"x": {"p": [2]}}
    merged = onward.merge(a, b, {"y": None})
    merged["x"]["p"].append(3)
    assert merged == {"x": {"p": [2, 3], "q": 1}, "y": None}
    assert (a, b) == ({"x": {"p": [1], "q": 1}}, {"x": {"p": [2]}})
    section = onward.Config({"base": {"o": {"lr": 1}}, "a": {"o": {"m": 2}}, "b": [{}, 3], "c": 4})
    assert onward.fill(section) == {
        "a": {"o": {"lr": 1, "m": 2}},
        "b": [{"o": {"lr": 1}}, 3],
        "c": 4,
    }
    assert onward.fill(section).a.o.lr == 1


def test_what_replaces_a_number_or_a_boolean_does_not_quietly_become_text(write, monkeypatch):
    monkeypatch.setenv("LR", "1e-3")
    write("base.yaml", "amp: true\nlr: 0.1")
    child = write("a.yaml", "_base_: base.yaml\namp: ${oc.env:UNSET,false}")
    assert load_config(child, ["lr=${oc.env:LR}"]) == {"amp": False, "lr": 0.001}
    assert "a.yaml:2: `1e-4,` replaces a number" in refusal(
        write("a.yaml", "_base_: base.yaml\nlr: 1e-4,")
    )
