"""Shared by the tests and by the examples in docstrings."""

import os
import sys
import warnings

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(OMP_NUM_THREADS="1", AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1")
os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy-secret")
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false", WANDB_MODE="offline"
)
# A run takes a GPU if it sees one, and each rank needs its own. So the GPUs are hidden, before any
# framework is imported. The workers of pytest-xdist inherit both variables.
os.environ.setdefault("TEST_HIDDEN_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_itemcollected(item):
    """Paddle needs an older Python than the other tests run on, so `-m paddle` selects its own."""
    values = getattr(item, "callspec", None) and item.callspec.params.values()
    if any(isinstance(value, str) and "paddle" in value for value in values or ()):
        item.add_marker("paddle")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    from processes import Job

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    for name in [name for name in os.environ if name.startswith("ONWARD_")]:
        monkeypatch.delenv(name)
    yield
    Job.end_all()


def _kit(name, monkeypatch):
    from toys import Kit

    monkeypatch.setenv("ONWARD_FRAMEWORK", name)
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip(name)
    return Kit(name)


@pytest.fixture(params=["torch", "paddle"])
def kit(request, monkeypatch):
    """Each framework in turn, in this process."""
    return _kit(request.param, monkeypatch)


@pytest.fixture
def torch_kit(monkeypatch):
    return _kit("torch", monkeypatch)


@pytest.fixture(params=["torch", "paddle"])
def framework(request):
    """Each framework in turn, for other processes."""
    return request.param


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path.relative_to(tmp_path)

    return write


@pytest.fixture(scope="session")
def s3_port():
    import s3

    with s3.server() as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch):
    """An empty bucket, for this process and those that it starts."""
    import s3fs

    import s3

    bucket = s3.Bucket(s3_port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    s3fs.S3FileSystem.clear_instance_cache()
    yield bucket
    bucket.close()
