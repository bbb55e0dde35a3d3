"""The command line: overrides, flags and dataclasses."""

import dataclasses
import enum
import functools
import gc
import json
import random
import subprocess
import sys
import uuid
import weakref
from pathlib import Path
from typing import Literal

import pytest

import onward
from onward import ConfigError, OnwardError, parse_args
from onward.config.invocation import invocation_of

from processes import command, launch

DEFAULT = {
    "optim": {"lr": 0.1, "weight_decay": 0},
    "epochs": 3,
    "amp": False,
    "tag": "a",
    "t": [{"p": 1}, {"p": 2}],
    "a.b": {1: "x"},
}


@pytest.mark.parametrize(
    ("argv", "change"),
    [
        (["optim.lr=1"], {"optim": {"lr": 1.0}}),
        (["--optim.lr", "-1e-3"], {"optim": {"lr": -0.001}}),
        (["--optim.weight-decay=0.5"], {"optim": {"weight_decay": 0.5}}),
        (["--lr", "2", "--epochs", "1e3"], {"optim": {"lr": 2.0}, "epochs": 1000}),
        (["--amp", "--tag", "010"], {"amp": True, "tag": "010"}),
        (["amp=1", "tag=a: b # c=d"], {"amp": True, "tag": "a: b # c=d"}),
        (["tag=null", "optim.lr=inf"], {"tag": None, "optim": {"lr": float("inf")}}),
        (["tag="], {"tag": ""}),
        (["t.1.p=5"], {"t": [{"p": 1}, {"p": 5}]}),
        (["~t.0", "+t.1={p: 3}", "t[0].p=4"], {"t": [{"p": 4}, {"p": 3}]}),
        (["+new.deep=[1, a]"], {"new": {"deep": [1, "a"]}}),
        (["a.b.1=y"], {"a.b": {1: "y"}}),
        (["optim.lr=${epochs}", "epochs=7"], {"optim": {"lr": 7}, "epochs": 7}),
        (["optim=@sgd.yaml", "optim.m=1"], {"optim": {"_delete_": True, "m": 1.0}}),
        (["sgd.yaml", "--fresh", "m=2"], {"m": 2.0}),
    ],
)
def test_overrides(write, argv, change):
    write("sgd.yaml", "m: 0.9")
    config = parse_args(DEFAULT, argv, aliases={"--lr": "optim.lr"})
    assert repr(config.to_dict()) == repr(onward.merge(DEFAULT, change))


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["optim.lrr=0.1"], "Did you mean `optim.lr`"),
        (["lr=0.1"], "Did you mean `optim.lr`"),
        (["--optim.lrr", "1"], "Did you mean `optim.lr`"),
        (["optim.lr=abc"], "It takes a number"),
        (["optim.lr="], "It takes a number"),
        (["amp=maybe"], "It takes true or false"),
        (["optim=3"], "It takes a mapping"),
        (["t=1,2"], "It takes a list"),
        (["t.2.p=1"], "is a list of 2"),
        (["~nothing"], "is not in the config"),
        (["--frsh"], "Did you mean `--fresh`"),
        (["--epochs"], "needs a value"),
        (["--seed"], "needs a value"),
        (["--seed", "x"], "a whole number"),
        (["--dir", "s3://bucket/a"], "use `mirror`"),
        (["onward.kep=1"], "Did you mean `keep`"),
        (["epochs", "=", "3"], "no spaces around"),
        (["--resume", "runs/typo"], "There is no run in runs/typo"),
    ],
)
def test_mistakes_are_refused(argv, expected):
    with pytest.raises(ConfigError, match=expected):
        parse_args(DEFAULT, argv)


def test_named_files_replace_the_default_file(write):
    write("default.yaml", "a: 1\nb: 1")
    write("one.yaml", "b: 2\nc: 2")
    write("two.json", '{"c": 3}')
    assert parse_args("default.yaml", ["one.yaml", "two.json"]) == {"b": 2, "c": 3}


def test_a_flag_that_is_also_a_key_is_refused_except_seed():
    with pytest.raises(ConfigError, match="--weights is ambiguous.*onward.weights=VALUE"):
        parse_args({"weights": "out/final"}, ["--weights", "a.pt"])
    with onward.start(parse_args({"seed": 1}, ["--seed", "5"])) as run:
        assert run.seed == run.config.seed == 5


def test_each_source_of_settings_overrides_the_one_before(monkeypatch):
    def seed(section, argv):
        with onward.start(parse_args({"onward": section}, argv), seed=1) as run:
            return run.seed

    assert [seed({}, []), seed({"seed": 2}, []), seed({"seed": 2}, ["--seed=3"])] == [1, 2, 3]
    monkeypatch.setenv("ONWARD_SEED", "4")
    assert seed({"seed": 2}, ["--seed=3"]) == 4


def test_help_lists_flags_aliases_and_values(capsys):
    with pytest.raises(SystemExit) as exit:
        parse_args(
            {**DEFAULT, "must": "???", "api_key": "hunter22"}, ["-h"], aliases={"-l": "optim.lr"}
        )
    text = capsys.readouterr().out
    assert exit.value.code == 0
    assert all(
        part in text for part in ("--eval-only", "-l VALUE", "optim.lr=0.1", "t.1.p=2", "must=")
    )
    assert "hunter22" not in text


class Norm(enum.Enum):
    LAYER = "layer"
    BATCH = "batch"


@dataclasses.dataclass
class Model:
    depth: int
    norm: Norm = Norm.LAYER


@dataclasses.dataclass(frozen=True)
class Experiment:
    model: Model
    betas: tuple[float, float] = (0.9, 0.999)
    amp: bool | None = None
    tag: str | None = None
    mode: Literal["on", "off"] = "on"
    root: Path = Path("data")
    heads: list[Model] = dataclasses.field(default_factory=list)


def test_a_dataclass_gives_defaults_types_and_an_instance(write):
    write("a.yaml", "amp: no\nmode: off\nheads: [{depth: 1}]\nonward: {dir: here}")
    config = parse_args(
        Experiment, ["a.yaml", "model.depth=1e1", "model.norm=batch", "tag=007", "--seed=2"]
    )
    model = Model(10, Norm.BATCH)
    assert config == Experiment(model, amp=False, tag="007", mode="off", heads=[Model(1)])
    with onward.start(config) as run:
        assert (run.config, run.seed, run.dir.name) == (config, 2, "here")
    assert parse_args(Experiment, ["--resume", "here"]) == config


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "`model.depth` is `\\?\\?\\?`"),
        ("model:\n  depth: 1.5", "a.yaml:2: `model.depth`: Expected `int`"),
        (
            "model: {depth: 1}\nheads:\n- dept: 1",
            "a.yaml:3: `heads.0.dept` is not a field.*`depth`",
        ),
        ("model: {depth: 1}\nbetas: [1]", "a.yaml:2: `betas`"),
    ],
)
def test_a_dataclass_validates(write, text, expected):
    with pytest.raises(ConfigError, match=expected):
        parse_args(Experiment, [str(write("a.yaml", text))])


def test_an_override_that_is_never_read_is_reported(capsys):
    config = parse_args(DEFAULT, ["optim.lr=1", "optim.weight_decay=1", "t.0.p=3", "epochs=1"])
    with onward.start(config) as run:
        assert (run.config.optim.lr, config.t[0].to_dict()) == (1, {"p": 3})
    assert (
        "set `epochs`, `optim.weight_decay`, which the script never read" in capsys.readouterr().err
    )


def only_parsing():
    return onward.parse_args({"a": 1, "b": 1}).a


def test_a_script_without_a_run_reports_too_and_shows_no_traceback():
    assert "set `b`, which" in launch(only_parsing, 1, "none", argv=["a=2", "b=2"]).succeed().output
    job = launch(only_parsing, 1, "none", argv=["c=2"]).wait()
    assert (job.statuses, job.output[:32]) == ([1], "error: `c` is not in the config.")


def copying():
    with onward.start(onward.parse_args({"a": 1}).to_dict()) as run:
        return run.seed


def test_flags_hold_for_a_copy_of_the_config():
    assert launch(copying, 1, "none", argv=["--seed", "9"]).results() == [9]


def test_the_command_prints_the_resolved_config_and_its_origins(write):
    write("a.yaml", "lr: 1e-4\nroot: /a\npassword: hunter22")
    write("b.yaml", "_base_: a.yaml\nd:\n  train: ${root}/t")
    assert (
        command("config", "b.yaml", "root=/c").stdout
        == "lr: 0.0001\nroot: /c\npassword: ???\nd:\n  train: /c/t\n"
    )
    lines = command("config", "b.yaml", "root=/c", "--origins").stdout.splitlines()
    assert [line.partition("# ")[2] for line in lines] == [
        "a.yaml:1",
        "the command line",
        "a.yaml:3",
        "b.yaml:3",
    ]
    failed = command("config", "b.yaml", "rot=1")
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)


def test_a_key_that_a_file_adds_and_nothing_reads_is_reported(write, capsys):
    write("a.yaml", "optim: {lrr: 1}\nextra: 2")
    with onward.start(parse_args(DEFAULT, ["a.yaml"])) as run:
        assert (run.config.optim.lr, run.config.extra) == (0.1, 2)
    assert "set `optim.lrr`, which the script never read" in capsys.readouterr().err


@dataclasses.dataclass
class Derived:
    lr: float = 0.1
    batch: int = 512
    tag: str | None = None
    half: float = dataclasses.field(init=False)

    def __post_init__(self):
        self.lr *= self.batch / 256
        self.half, self.tag = self.lr / 2, self.tag or uuid.uuid4().hex


def scaled(argv):
    config = parse_args({"lr": 0.1, "batch": 512}, argv)
    return onward.merge(config, {"lr": config.lr * config.batch / 256})


@pytest.mark.parametrize("parse", [functools.partial(parse_args, Derived), scaled])
def test_what_a_script_derives_is_not_derived_twice_on_a_resume(parse):
    first = parse(["--dir=run", "lr=1", "onward.keep=7"])
    onward.start(first).close()
    for _ in range(2):
        onward.start(again := parse(["--resume", "run"])).close()
        assert again == first
    assert [each["changes"] for each in onward.open_run("run").journal()["attempts"]] == [[]] * 3
    assert (onward.open_run("run").config.lr, parse(["--resume", "run", "batch=256"]).lr) == (2, 1)
    assert "keep: 7" in Path("run/code/parsed.yaml").read_text()


def test_a_resume_follows_references_in_lists_and_repeats_no_removal(write):
    write("a.yaml", "root: /old\ntrain: ['${root}/a', '${root}/b', '${root}/c']")
    onward.start(parse_args("a.yaml", ["--dir=run"])).close()
    for _ in range(2):
        onward.start(
            config := parse_args("a.yaml", ["--resume=run", "root=/new", "~train.0"])
        ).close()
        assert config.train == ["/new/b", "/new/c"]


def test_a_resume_refuses_a_file_that_it_would_ignore(write):
    onward.start(parse_args({"lr": 0.1}, ["--dir=run"])).close()
    write("same.yaml", "lr: 0.1"), write("big.yaml", "lr: 0.5")
    assert parse_args({"lr": 0.1}, ["same.yaml", "--resume=run"]).lr == 0.1
    with pytest.raises(ConfigError, match="big.yaml differs from it in `lr`"):
        parse_args({"lr": 0.1}, ["big.yaml", "--resume=run"])


def test_the_seed_can_be_given_like_a_key_that_the_config_lacks():
    with onward.start(parse_args({"lr": 0.1}, ["seed=4"])) as run:
        assert (run.seed, run.config) == (4, {"lr": 0.1})


def test_an_override_of_a_dataclass_is_checked_but_not_reported_as_unread(capsys):
    onward.start(parse_args(Experiment, ["model.depth=2"])).close()
    assert "never read" not in capsys.readouterr().err
    with pytest.raises(ConfigError, match="`model.width` is not a field of Model"):
        parse_args(Experiment, ["model.depth=2", "+model.width=2"])


@pytest.mark.parametrize("slots", [False, True])
def test_each_dataclass_instance_keeps_its_own_flags(slots):
    kind = dataclasses.make_dataclass("Kind", [("a", int, 1)], slots=slots)
    first, second = parse_args(kind, ["--seed=1"]), parse_args(kind, ["--seed=2"])
    assert [invocation_of(each).flags["seed"] for each in (first, second)] == ["1", "2"]


@pytest.mark.parametrize("default", [DEFAULT, Derived])
def test_a_config_that_the_script_drops_is_freed_with_its_invocation(default):
    config = parse_args(default, [])
    references = weakref.ref(config), weakref.ref(invocation_of(config))
    del config
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def reading_nothing():
    onward.start(onward.parse_args({"a": 1, "seed": 1})).close()


def test_a_run_reports_once_and_counts_the_seed_as_read():
    output = launch(reading_nothing, 1, "none", argv=["a=2", "seed=2"]).succeed().output
    assert (output.count("never read"), "set `a`, which" in output) == (1, True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"format": 1, "refer', "run/run.json is damaged"),
        (b"\xff", "run/run.json is damaged"),
        ("[]", "run/run.json is damaged"),
        ('{"format": 1, "references": [], "attempts": [{}]}', "run/run.json is damaged"),
        ('{"format": 99, "attempts": "changed"}', "run/run.json has format 99. Upgrade"),
    ],
)
def test_a_resume_refuses_damaged_or_newer_metadata(write, text, expected):
    write("run/run.json", text)
    with pytest.raises(OnwardError, match=expected):
        parse_args({"a": 1}, ["--resume=run"])


def test_a_resume_reads_metadata_with_a_nan_and_a_word_that_is_not_utf_8(write):
    attempts = [{"command": ["python", "caf\udce9.py"]}]
    entries = {"format": 1, "latest": {"loss": float("nan")}, "references": []}
    write("run/run.json", json.dumps({**entries, "attempts": attempts}))
    write("run/config.yaml", "a: 2")
    assert parse_args({"a": 1}, ["--resume=run"]) == {"a": 2}


def test_parsing_without_a_dataclass_or_a_resume_does_not_import_msgspec():
    script = "import sys, onward; onward.parse_args({'a': 1}).a; sys.exit('msgspec' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "a=2", "--fresh"], check=True)


@dataclasses.dataclass
class Filled:
    seed: int = -1
    lr: float | None = None
    key: str = "a-long-key"
    api_key: str = ""

    def __post_init__(self):
        self.seed = random.SystemRandom().getrandbits(31) if self.seed < 0 else self.seed
        self.lr, self.api_key = 2 * (self.lr or 0.1), self.key


def test_a_drawn_seed_is_kept_and_an_edit_of_a_derived_config_is_refused():
    onward.start(first := parse_args(Filled, ["--dir=run"])).close()
    assert parse_args(Filled, ["--resume=run"]) == first
    assert "a-long-key" not in Path("run/code/parsed.yaml").read_text()
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("0.2", "0.5"))
    with pytest.raises(ConfigError, match="was edited.*pass key=value"):
        parse_args(Filled, ["--resume=run"])


def test_a_key_that_was_added_again_can_be_removed_again():
    for words in (["--dir=run", "~a"], ["--resume=run", "+a=2"], ["--resume=run", "~a"]):
        onward.start(config := parse_args({"a": 1}, words)).close()
    assert config == parse_args({"a": 1}, words) == {}


type Switch = bool


@pytest.mark.parametrize("words", [["augment=yes"], ["--augment"]])
def test_a_field_whose_type_is_an_alias_is_read_by_that_type(words):
    options = dataclasses.make_dataclass("Options", [("augment", Switch, False)])
    assert onward.parse_args(options, words).augment is True


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("Unknown | None", "'Unknown' is not defined.*TYPE_CHECKING"), (list | set, "cannot hold")],
)
def test_a_field_whose_type_cannot_be_checked_is_refused_with_the_cause(kind, expected):
    options = dataclasses.make_dataclass("Options", [("odd", kind, None)])
    with pytest.raises(onward.ConfigError, match=expected):
        onward.parse_args(options, [])
