"""No secret reaches the run folder or its identity."""

import logging
import os
import re
import subprocess
from pathlib import Path

import pytest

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
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@a", "commit", "-m", "a"],
    ):
        subprocess.run(["git", *words], check=True, capture_output=True)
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
