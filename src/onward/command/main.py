"""The command line. Each command imports what it needs, so that the others start quickly."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from onward.ground.errors import OnwardError
from onward.ground.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
_REST_IS_THE_SCRIPTS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def _node_option(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(help=f"For several machines: {text}")
    return option


def _show_version(asked: bool) -> None:
    if asked:
        print(f"onward {__version__}")
        raise typer.Exit


@app.callback()
def _onward(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Training runs that continue to the same bits."""


@app.command(epilog="Example: onward new digits && cd digits && python train.py")
def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    paddle: Annotated[bool, typer.Option("--paddle", help="For Paddle, not PyTorch.")] = False,
) -> None:
    """Write a starter project: a small CNN on scikit-learn's digits."""
    from onward.command.starter import write_starter

    write_starter(folder, "paddle" if paddle else "torch")


@app.command(
    context_settings=_REST_IS_THE_SCRIPTS, epilog="Example: onward run -n 4 train.py lr=1e-3"
)
def run(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGUMENTS]...")],
    ranks: Annotated[
        int, typer.Option("--ranks", "-n", "--nproc-per-node", min=1, help="Ranks on this machine.")
    ] = 1,
    restarts: Annotated[int, typer.Option(min=0, help="Times to go on after a failure.")] = 0,
    nnodes: Annotated[str | None, _node_option("their number.")] = None,
    node_rank: Annotated[str | None, _node_option("this one's number, from 0.")] = None,
    master_addr: Annotated[str | None, _node_option("the address of number 0.")] = None,
    master_port: Annotated[str | None, _node_option("a free port on it.")] = None,
    rdzv_backend: Annotated[str | None, _node_option("as for torchrun.")] = None,
    rdzv_endpoint: Annotated[str | None, _node_option("as for torchrun.")] = None,
    rdzv_id: Annotated[str | None, _node_option("as for torchrun.")] = None,
    rdzv_conf: Annotated[str | None, _node_option("as for torchrun.")] = None,
    local_addr: Annotated[str | None, _node_option("this one's own address.")] = None,
) -> None:
    """Run a script on several ranks. The exit status is 75 if the run is paused."""
    from onward.command import launch

    given = {"nnodes": nnodes, "node-rank": node_rank, "master-addr": master_addr}
    given |= {"master-port": master_port, "rdzv-backend": rdzv_backend, "rdzv-id": rdzv_id}
    given |= {"rdzv-endpoint": rdzv_endpoint, "rdzv-conf": rdzv_conf, "local-addr": local_addr}
    nodes = [f"--{name}={value}" for name, value in given.items() if value is not None]
    raise typer.Exit(
        launch.run(launch.Job(ranks, command, restarts, nodes if nnodes != "1" else []))
    )


@app.command(epilog="Example: onward config configs/vit.yaml optim.lr=1e-3 --origins")
def config(
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    origins: Annotated[
        bool, typer.Option("--origins", help="Show where each value came from.")
    ] = False,
) -> None:
    """Print a config as a run would store it: resolved, and without secrets."""
    from onward.command.config import resolved

    print(resolved(file, overrides or [], origins), end="")


@app.command(epilog="Example: onward stop runs/config-3fa2c1d9")
def stop(folder: RunFolder) -> None:
    """Ask a live run to finish its step, save and exit. It works from any machine with the disk."""
    from onward.command.care import stop

    stop(folder)


@app.command(epilog="Example: onward verify runs/config-3fa2c1d9")
def verify(
    folder: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URL.")],
) -> None:
    """Check every file of a run against its checksum. The exit status is 1 if any is damaged."""
    from onward.command.care import verify

    raise typer.Exit(0 if verify(folder) else 1)


def main() -> None:
    try:
        app(prog_name="onward")
    except OnwardError as error:
        sys.exit(f"error: {error}")
