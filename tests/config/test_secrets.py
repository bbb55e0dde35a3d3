"""No secret reaches the run folder or its identity."""

import contextlib
import copy
import inspect
import json
import logging
import os
import pprint
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import onward
from onward.config.secret_patterns import PATTERNS

from processes import launch

CONFIG = """\
pad_token: <pad>
wandb: {api_key: '${oc.env:MY_VALUE}', header: 'Bearer ${wandb.api_key}'}
innocent: ${oc.env:HF_TOKEN}
db: {password: SECRET-file, url: 'postgres://me:SECRET-url@host/db'}
fallback: {secret: '${oc.env:UNSET,SECRET-default}'}
unused: {secret: '${oc.env:MY_VALUE,SECRET-unused}'}
hf_token: ???
"""


@pytest.fixture(autouse=True)
def _outside_this_repository(monkeypatch):
    """Otherwise a run in this process would store the uncommitted changes of this very file."""
    monkeypatch.setattr("onward.user_code.script", lambda: None)


def leaking():
    config = onward.parse_args("config.yaml")
    with onward.start(config) as run:
        print(config)
        for _ in run.steps(steps=1):
            run.log(text=config.db.url)
        logging.info("%s", config.to_dict())
        raise ValueError(f"{config.db.url} {run.dir.name}")


def test_secrets_from_files_the_environment_and_the_command_line_stay_out(write):
    write("config.yaml", CONFIG.replace("SECRET-file", "SECRET-committed"))
    commit_all()
    write("config.yaml", CONFIG)
    for n, argv in enumerate(
        [["hf_token=SECRET-typed"], ["--hf-token", "SECRET", "db.password=SECRET-2"]]
    ):
        env = {"MY_VALUE": f"SECRET-variable{n}", "HF_TOKEN": f"SECRET-hub{n}"}
        assert "ValueError" in launch(leaking, 1, "none", argv=argv, env=env).wait().output
    [folder] = Path("runs").iterdir()
    texts = {path.name: path.read_text("latin-1") for path in folder.rglob("*") if path.is_file()}
    assert [name for name, text in texts.items() if "SECRET" in text] == []
    assert "password" in texts["attempt-1.diff"]
    assert "<pad>" in texts["log.txt"]
    assert onward.open_run(folder).config == {
        "pad_token": "<pad>",
        "wandb": {"api_key": "${oc.env:MY_VALUE}", "header": "Bearer ${wandb.api_key}"},
        "innocent": "${oc.env:HF_TOKEN}",
        "db": {"password": "???", "url": "???"},
        "fallback": {"secret": "???"},
        "unused": {"secret": "???"},
        "hf_token": "???",
    }


def test_the_rest_of_a_url_is_part_of_the_identity():
    urls = ["https://a:one@host/x", "https://a:two@host/x", "https://a:one@host/y"]
    folders = []
    for url in urls:
        with onward.start({"data": url}) as run:
            folders.append(run.dir)
    assert folders[0] == folders[1] != folders[2]


def test_a_resume_takes_secrets_from_the_scripts_own_file(write):
    write("config.yaml", "a: 1\nlogin: {password: hunter22}")
    with onward.start(onward.parse_args("config.yaml", ["a=2"]), dir="run"):
        pass
    assert onward.parse_args("config.yaml", ["--resume", "run"]) == {
        "a": 2,
        "login": {"password": "hunter22"},
    }


@pytest.mark.parametrize(
    "key", ["apiKey", "API-KEY", "db_password", "aws_secret_access_key", "hf_token", "token"]
)
def test_secret_names(key):
    assert PATTERNS.is_secret(key, "abcdefgh")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("pad_token", "<|endoftext|>"),
        ("start_token", "StartOfTranscript"),
        ("secret", 8),
        ("cls_token", True),
        ("max_tokens", 30),
        ("key", "image"),
        ("api_key_file", "a.txt"),
    ],
)
def test_ordinary_names(key, value):
    assert not PATTERNS.is_secret(key, value)


@pytest.mark.parametrize(
    "config",
    [
        {"api_keys": ["SECRET-a"]},
        {"dsn": "host=a password=SECRET-b"},
        {"a": "redis://:SECRET/c@host"},
        {"pwd": "SECRET"},
        {"wandb": {"key": "SECRET"}},
    ],
)
def test_other_spellings_stay_out_and_are_named(config, capsys):
    with onward.start(config, dir="run"):
        pass
    assert not any(b"SECRET" in path.read_bytes() for path in Path("run").glob("*.*"))
    assert "These keys hold secrets" in capsys.readouterr().err


def with_literals():
    password: str = "SECRET-with spaces"
    password = os.environ.get("UNSET", "SECRET-fallback")
    os.environ["HF_TOKEN"] = "SECRET-item"
    del os.environ["HF_TOKEN"]
    config = onward.parse_args({"api_key": "SECRET-default", "pad_token": "<pad>"})
    onward.start(config, dir="run").close()
    return "{password}{secret}".format(password=password, secret="SECRET-keyword")


def test_secrets_in_the_script_stay_out_even_if_the_run_never_saw_them():
    launch(with_literals, 1, "none", argv=["api_key=another-one"]).succeed()
    stored = Path("run/code/with_literals.py").read_text()
    assert stored == re.sub(r"SECRET-[\w ]+", "???", Path("with_literals.py").read_text())


def commit_all():
    author = ["-c", "user.name=a", "-c", "user.email=a@a"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "a"]):
        subprocess.run(["git", *words], check=True, capture_output=True)


def files_with_a_secret(folder="run"):
    found = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert found
    return [path.name for path in found if b"SECRET" in path.read_bytes()]


def importing_late():
    with onward.start(onward.parse_args("config.yaml"), dir="run") as run:
        import late

        for _ in run.steps(steps=late.STEPS):
            pass


def test_only_what_the_run_loaded_gets_a_diff(write):
    others = ["run.sh", "job.sbatch", ".envrc", "Dockerfile", "a b.ipynb", "unused.py", "b.yaml"]
    key = "private_key: |\n" + "".join(f"  SECRET-line-{n}\n" for n in range(9))
    write("config.yaml", "_base_: base.yaml\nprivate_key: overridden")
    write("base.yaml", key + "lr: 1\n")
    write("late.py", "STEPS = 1\n")
    for name in others:
        write(name, "")
    commit_all()
    write("base.yaml", key.replace("line-8", "other") + "lr: 2\n")
    write("late.py", "STEPS = 2\n")
    for name in others:
        write(name, "export ANY_NAME=SECRET")
    launch(importing_late, 1, "none").succeed()
    diff = Path("run/code/attempt-1.diff").read_text()
    assert files_with_a_secret() == []
    assert all(part in diff for part in ["+lr: 2", "+STEPS = 2", *map(repr, others)])


FORMS = {
    "private_key": "first line\nSECRET-second-line\n",
    "password": "with \\ and ' and \" SECRET",
    "smtp_pass": "SECRETword",
    "server_pass": "SECRETother",
    "azure_storage_key": "SECRET12abcdef123456",
    "headers": ["Authorization: Bearer SECRET13"],
    "connection": "Protocol=https;AccountName=a;AccountKey=SECRET+/14==;Suffix=b",
    "notify": "https://hooks.slack.com/services/T0/B0/SECRET15",
    "hub": "hf_SECRET" + "a" * 28,
    "note": "-----BEGIN PRIVATE KEY-----\nSECRET16\n-----END PRIVATE KEY-----",
}


def test_printing_or_tracking_a_config_reveals_no_secret(capsys):
    config = onward.Config({"section": FORMS, "lr": 0.1})
    print(config, config.section, f"{config}")
    with onward.start(config, dir="run") as run:
        assert "SECRET" not in capsys.readouterr().out
        plain = config.to_dict()
        print(plain, json.dumps(plain), yaml.safe_dump(plain), pprint.pformat(plain))
        run.track(settings=plain, path=[Path("a", FORMS["hub"])])
        for _ in run.steps(steps=1):
            onward.save(run.dir / "media" / "mine.safetensors", {"config": plain})
    assert files_with_a_secret() == []
    assert onward.load("run/media/mine.safetensors")["config"]["section"]["smtp_pass"] == "???"


def test_tracked_state_gets_the_secrets_of_the_attempt_that_restores_it(monkeypatch):
    def attempt(number, **settings):
        monkeypatch.setenv("HF_TOKEN", variable := f"SECRET{number}abcdef12345")
        config = {"api_key": f"SECRET-{number}", "pin": {"password": number}, "lr": 0.1}
        state = {**config, "texts": [f"?{config['api_key']}!", variable, "Bearer " + "a1" * 9]}
        expected = copy.deepcopy(state) | {"seen": [1, 1]}
        with contextlib.suppress(SystemExit), onward.start(config, dir="run", **settings) as run:
            run.track(state=state)
            for _ in run.steps(steps=2):
                state.setdefault("seen", []).append(1)
        return state, expected

    attempt(1, stop_at=1)
    state, expected = attempt(2)
    assert (state, files_with_a_secret()) == (expected, [])


def logging_in():
    login = dict
    onward.start(dir="run").close()
    # Run it with WANDB_API_KEY=SECRET0123456789abcdef.
    login(option="--api-key", default="SECRET0123456789fedcba")
    return lambda: (login("hf_SECRET1234567"), login(key="SECRET0123456789"))


def test_the_argument_of_a_login_stays_out_of_the_copy_of_the_script():
    Path("train.py").write_text(f"import onward\n{inspect.getsource(logging_in)}\nlogging_in()")
    subprocess.run([sys.executable, "train.py"], check=True, capture_output=True)
    assert files_with_a_secret() == []


def folder_of(config, **settings):
    with onward.start(config, **settings) as run:
        return run.dir.name


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("low_pass", [100, 200]),
        ("low_pass", ["butterworth", "chebyshev"]),
        ("render_pass", ["albedo", "normals"]),
        ("cache_key", ["0123456789abcdef", "0123456789abcdee"]),
        ("storage_key", ["data/train_2020.parquet", "data/train_2021.parquet"]),
        ("model", ["sk-learn-random-forest-baseline", "sk-learn-random-forest-deeper"]),
    ],
)
def test_values_that_only_resemble_secrets_keep_their_runs_apart(key, values):
    first, second, again = (folder_of({key: value}) for value in [*values, values[0]])
    assert first == again != second
    folder_of({key: values[0]}, dir="named")
    with pytest.raises(onward.OnwardError, match="holds a different run"):
        folder_of({key: values[1]}, dir="named")


@pytest.mark.parametrize("key", ["smtp_pass", "headers", "connection", "notify", "hub", "note"])
def test_a_new_secret_continues_the_run(key):
    rotated = json.loads(json.dumps(FORMS[key]).replace("SECRET", "ROTATE"))
    assert folder_of({key: FORMS[key]}) == folder_of({key: rotated})


def test_a_resume_never_takes_a_doubtful_value_from_a_file_that_has_another():
    default = {"render_pass": "albedo"}
    folder_of(onward.parse_args(default, ["render_pass=normals"]), dir="run")
    with pytest.raises(onward.ConfigError, match="render_pass"):
        onward.parse_args(default, ["--resume", "run"])
    assert onward.parse_args({"render_pass": "normals"}, ["--resume=run"]).render_pass == "normals"


@pytest.mark.parametrize("settings", [{}, {"dir": "named"}])
def test_the_identity_does_not_depend_on_an_unrelated_variable(monkeypatch, settings):
    def folder_with(password):
        monkeypatch.setenv("DB_PASSWORD", password)
        return folder_of({"dataset": "SECRETnet"}, **settings)

    first = folder_with("SECRETnet")
    assert files_with_a_secret(settings.get("dir", "runs")) == []
    assert first == folder_with("other-word") == folder_with("SECRETnet")


def test_a_token_that_is_unset_or_a_password_that_is_a_word_does_not_move_the_run():
    assert len({folder_of({"hf_token": token}) for token in (None, "", "SECRET")}) == 1
    words = ("postgres", "another")
    assert len({folder_of({"password": word, "data": "/postgres/x"}) for word in words}) == 1


def test_tracked_text_that_happens_to_hold_a_password_comes_back_as_it_was():
    for password, texts in (("dragon", ["a dragon flies", "dragon"]), ("tiger", [])):
        with onward.start({"password": password}, dir="run") as run:
            run.track(texts=texts)
            for _ in run.steps(steps=2):
                run.stop(f"{password} is wrong")
    assert texts == ["a dragon flies", "dragon"]
    assert b"dragon" not in Path("run/checkpoints/step-00000001/manifest.json").read_bytes()


def test_a_resume_never_swaps_a_signed_url_for_the_default_one():
    default = {"data": "https://host/small.tar?sig=SECRET"}
    folder_of(onward.parse_args(default, ["data=https://host/big.tar?sig=SECRET"]), dir="run")
    with pytest.raises(onward.ConfigError, match="`data`"):
        onward.parse_args(default, ["--resume", "run"])
