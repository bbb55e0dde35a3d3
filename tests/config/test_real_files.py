"""Config files of public research repos, read in place when they lie beside the project."""

import ast
import json
import os
import tomllib
from pathlib import Path

import pytest
import yaml

import onward

ROOT = Path(__file__).absolute().parents[3] / "shared" / "configs"
pytestmark = pytest.mark.skipif(not ROOT.is_dir(), reason="the real configs are not here")


class Tagged(dict):
    """Their authors' loader makes an object of it, which replaces and does not merge."""


class Reference(yaml.SafeLoader):
    pass


Reference.add_multi_constructor(
    "!", lambda loader, tag, node: Tagged(_target_=tag, **loader.construct_mapping(node, deep=True))
)


def as_yacs_reads(value):
    if isinstance(value, dict):
        return type(value)({key: as_yacs_reads(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return [as_yacs_reads(item) for item in value]
    try:
        read = ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return value
    return value if isinstance(read, str | int) else as_yacs_reads(read)


def laid_over(below, above):
    if type(below) is not dict or type(above) is not dict:
        return above
    return {**below, **{key: laid_over(below.get(key), value) for key, value in above.items()}}


def as_their_authors_read(path):
    if path.suffix in (".json", ".toml"):
        return (json if path.suffix == ".json" else tomllib).loads(path.read_text())
    own, whole = as_yacs_reads(yaml.load(path.read_text(), Reference) or {}), {}
    bases = own.pop("_BASE_", [])
    for base in [bases] if isinstance(bases, str) else bases:
        whole = laid_over(whole, as_their_authors_read(path.parent / base))
    return laid_over(whole, own)


def expected_refusal(path):
    text = path.read_text()
    if "detectron2" in path.parts and "retinanet" in path.name.lower():
        return "would run Python code"
    if path.name in ("picodet_s_192_pedestrian.yml", "ppyoloe_crn_s_80e_smoking_visdrone.yml"):
        return "is set twice"
    if "lightning-hydra-template" in path.parts:
        if any(line.startswith("defaults:") for line in text.splitlines()):
            return "Compose the config with Hydra"
        if "${" in text or "???" in text:
            return "must be given|is not in the config|environment variable"
    return None


def test_every_file_loads_as_its_authors_meant_or_gets_its_reason():
    paths = [p for p in sorted(ROOT.rglob("*")) if p.suffix in (".yaml", ".yml", ".json", ".toml")]
    assert len(paths) == 348
    wrong = []
    for path in paths:
        if reason := expected_refusal(path):
            with pytest.raises(onward.ConfigError, match=rf"^\S+:\d+: [^\n]*({reason})[^\n]*$"):
                onward.load_config(path)
        elif onward.load_config(path).to_dict() != as_their_authors_read(path):
            wrong.append(str(path))
    assert wrong == []


def test_fill_completes_openspheres_specs():
    paths = sorted((ROOT / "opensphere").rglob("train/*.yml"))
    assert paths
    for path in paths:
        config = onward.load_config(path)
        data, model = onward.fill(config.data), onward.fill(config.model)
        for split in (data.train, *data.val):
            assert {"type", "data_dir", "name"} <= set(split.dataset)
            assert {"type", "batch_size", "num_workers"} <= set(split.dataloader)
        for part in (model.backbone, model.head):
            assert all("type" in part[name] for name in ("net", "optimizer", "scheduler"))
        onward.MetricLog(columns=config.project.train_log.headers)


def test_hydras_template_composes_and_starts(monkeypatch):
    import hydra

    monkeypatch.setenv("PROJECT_ROOT", os.getcwd())
    folder = ROOT / "lightning-hydra-template" / "configs"
    plain_logs = ["hydra/job_logging=default", "hydra/hydra_logging=default"]
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        composed = hydra.compose("train", ["paths.output_dir=out", "paths.work_dir=.", *plain_logs])
    with onward.start(composed, framework="none") as run:
        assert run.config.data.train_val_test_split == [55000, 5000, 10000]
    assert onward.open_run(run.dir).config.data.data_dir == f"{os.getcwd()}/data/"
