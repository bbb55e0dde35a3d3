"""Configs, and the time to import."""

import functools
import subprocess
import sys
from pathlib import Path

import mmengine
import yaml
from omegaconf import OmegaConf

import onward

from timing import Timed, compare


def repeated(function, times):
    return lambda: [function() for _ in range(times)][-1]


def time_loading():
    for keys in (300, 3000):
        values = [0.5, "text", 12, True, [1, 2, 3], None]
        tree = {
            f"s{a}": {f"g{b}": {f"k{c}": values[c] for c in range(6)} for b in range(5)}
            for a in range(keys // 30)
        }
        Path("a.yaml").write_text(yaml.safe_dump(tree))
        peers = {
            "MMEngine": lambda: mmengine.Config.fromfile("a.yaml"),
            "OmegaConf": lambda: OmegaConf.load("a.yaml"),
        }
        compare(
            f"Loading a config of {keys:,} keys",
            repeated(lambda: onward.load_config("a.yaml"), 5),
            {name: repeated(peer, 5) for name, peer in peers.items()},
            repeated(lambda: yaml.load(Path("a.yaml").read_text(), yaml.CSafeLoader), 5),
            same=lambda ours, theirs: all(
                theirs[key] == value for key, value in ours.to_dict().items()
            ),
            per=5,
        )

    def reading(config):
        for _ in range(20_000):
            value = config.s0.g0
        return value.k0

    theirs = {"MMEngine": functools.partial(reading, mmengine.Config.fromfile("a.yaml"))}
    compare(
        "Reading `config.a.b`",
        functools.partial(reading, onward.load_config("a.yaml")),
        theirs,
        per=20_000,
    )


def time_importing():
    def importing(statement):
        script = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
        return lambda: Timed(float(subprocess.check_output([sys.executable, "-c", script])))

    ours = importing("import onward; onward.load_config")
    compare(
        "Importing, up to `load_config`",
        ours,
        {"Hydra": importing("import hydra")},
        importing("import yaml"),
        turns=11,
    )
