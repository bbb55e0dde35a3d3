"""The command line. Each command imports what it needs, so that the others start quickly."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from onward.errors import OnwardError
from onward.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
RunPathOrUrl = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URL.")]
Runs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RUN]...", help="Runs, or folders of runs. By default, ./runs."),
]
Script = Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGUMENTS]...")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Follow = Annotated[
    bool, typer.Option("--follow", "-f", help="Keep updating while the run is live.")
]
Ranks = Annotated[
    int,
    typer.Option(
        "--ranks", "-n", "--nproc-per-node", min=1, help="The number of ranks on each machine."
    ),
]
SameRanks = Annotated[
    int | None,
    typer.Option(
        "--ranks", "-n", min=1, help="The number of ranks. By default, as many as the run had."
    ),
]
BranchStep = Annotated[
    int, typer.Option(min=0, help="The last step to keep. It needs no checkpoint.")
]
Slurm = Annotated[
    bool, typer.Option("--slurm", help="Submit to SLURM, and requeue when the time is up.")
]
Sbatch = Annotated[
    list[str] | None,
    typer.Option("--sbatch", metavar="NAME=VALUE", help="An option of sbatch, such as time=90."),
]
XAxis = Annotated[
    str, typer.Option("--x", "-x", help="The x axis: step, time, samples, or a metric's name.")
]
Smooth = Annotated[
    float, typer.Option(min=0, max=0.99, help="The weight of the past in a moving average.")
]
Seeds = Annotated[
    bool, typer.Option("--seeds", help="Draw the mean and the spread of runs that differ by seed.")
]
_PASS_REST_TO_SCRIPT = {"allow_interspersed_args": False, "ignore_unknown_options": True}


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
    from onward.cli.starter import write_starter

    write_starter(folder, "paddle" if paddle else "torch")


@app.command(
    context_settings=_PASS_REST_TO_SCRIPT, epilog="Example: onward run -n 4 train.py lr=1e-3"
)
def run(
    command: Script,
    ranks: Ranks = 1,
    restarts: Annotated[int, typer.Option(min=0, help="How often to restart after a failure.")] = 0,
    slurm: Slurm = False,
    sbatch: Sbatch = None,
    nnodes: Annotated[str | None, _node_option("how many there are.")] = None,
    node_rank: Annotated[str | None, _node_option("this machine's number, from 0.")] = None,
    master_addr: Annotated[str | None, _node_option("the address of machine 0.")] = None,
    master_port: Annotated[str | None, _node_option("a free port on machine 0.")] = None,
    rdzv_backend: Annotated[str | None, _node_option("as for torchrun.")] = None,
    rdzv_endpoint: Annotated[str | None, _node_option("as for torchrun.")] = None,
    rdzv_id: Annotated[str | None, _node_option("as for torchrun.")] = None,
    rdzv_conf: Annotated[str | None, _node_option("as for torchrun.")] = None,
    local_addr: Annotated[str | None, _node_option("this machine's address.")] = None,
) -> None:
    """Run a script on several ranks. The exit status is 75 if the run is paused.

    Any setting of the run, such as --stop-at 100, may stand before the script.
    """
    from onward.cli import launch

    if slurm or sbatch:
        from onward.cli.slurm import submit

        submit(
            [command], ranks, restarts, [*([f"nodes={nnodes}"] if nnodes else []), *(sbatch or [])]
        )
        return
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
    json: Json = False,
) -> None:
    """Print a config as a run would store it: resolved, and without secrets."""
    from onward.cli.config import show_config

    show_config(file, overrides or [], origins, json)


@app.command(epilog="Example: onward stop runs/config-3fa2c1d9")
def stop(folder: RunFolder) -> None:
    """Ask a live run to finish its step, save and exit. It works from any machine with the disk."""
    from onward.cli.stop import stop

    stop(folder)


@app.command(epilog="Example: onward verify runs/config-3fa2c1d9")
def verify(folder: RunPathOrUrl, json: Json = False) -> None:
    """Check every file of a run against its checksum. The exit status is 1 if any is damaged."""
    from onward.cli.verify import verify

    raise typer.Exit(0 if verify(folder, json) else 1)


@app.command(
    context_settings=_PASS_REST_TO_SCRIPT,
    epilog="Example: onward sweep -j 4 train.py lr=0.1,0.01 seed=0,1,2",
)
def sweep(
    command: Script,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs", "-j", min=1, help="Runs at a time. By default, one for each GPU or core."
        ),
    ] = None,
    devices: Annotated[str | None, typer.Option(help="GPUs such as 0,1, or cpu.")] = None,
    ranks: Annotated[
        int | None,
        typer.Option("--ranks", "-n", "--nproc-per-node", min=1, help="The ranks of each run."),
    ] = None,
    slurm: Slurm = False,
    sbatch: Sbatch = None,
    parent: Annotated[
        str | None, typer.Option("--from", metavar="RUN", help="Fork this run. Give no script.")
    ] = None,
    step: Annotated[int | None, typer.Option(min=0, help="The step at which to fork it.")] = None,
    only_list: Annotated[
        bool, typer.Option("--list", "--dry-run", help="Print the runs, and start none.")
    ] = False,
) -> None:
    """Run a script for each combination of values. Run it again to continue unfinished runs.

    Write the values as the script takes them: lr=0.1,0.01 or, for its own argparse, --lr 0.1,0.01.
    """
    from onward.cli.slurm import submit
    from onward.cli.sweep import grid, list_runs, sweep, sweep_forks

    if (parent is None) != (step is None) or (parent and (slurm or sbatch)):
        raise OnwardError("--from and --step go together, and not with --slurm.")
    if parent is None and command[0].endswith(".py") and not Path(command[0]).exists():
        raise OnwardError(f"There is no script {command[0]}.")
    if only_list:
        forking = ["onward", "fork", parent, "--step", str(step)] if parent else []
        list_runs(command, ranks, forking)
        return
    if parent is not None and step is not None:
        raise typer.Exit(sweep_forks(parent, step, command, ranks, jobs, devices))
    ranks = ranks or 1
    if not slurm and not sbatch:
        raise typer.Exit(sweep(command, ranks, jobs, devices))
    limit = [f"array_parallelism={jobs}"] if jobs else []
    submit([words for _, words in grid(command)], ranks, 0, [*limit, *(sbatch or [])])


@app.command(
    context_settings=_PASS_REST_TO_SCRIPT, epilog="Example: onward check -n 3 train.py epochs=1"
)
def check(
    command: Script,
    steps: Annotated[
        int, typer.Option(min=2, help="Steps to run. It stops and resumes halfway.")
    ] = 6,
    ranks: Annotated[
        int,
        typer.Option(
            "--ranks", "-n", min=1, help="Ranks to run on. With several, also resume on one."
        ),
    ] = 1,
) -> None:
    """Test in scratch folders that a script resumes exactly. The exit status is 1 if not."""
    from onward.cli.check import check

    raise typer.Exit(0 if check(command, steps, ranks) else 1)


@app.command(epilog="Example: onward replay runs/config-3fa2c1d9 --step 4121 --each")
def replay(
    folder: RunPathOrUrl,
    step: Annotated[int, typer.Option(min=1, help="The step, counted from 1 as in the metrics.")],
    each: Annotated[bool, typer.Option("--each", help="Also run each sample alone.")] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Stop in pdb at that step, on one rank.")
    ] = False,
    ranks: SameRanks = None,
    json: Json = False,
) -> None:
    """Take one step again in a scratch folder, and print its samples and values."""
    from onward.cli.replay import replay

    replay(folder, step, ranks, debug, each, json)


@app.command(epilog="Example: onward fork runs/config-3fa2c1d9 --step 9000 cooldown=1000")
def fork(
    folder: RunPathOrUrl,
    step: BranchStep,
    changes: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]... [-- ARGUMENTS...]")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The NAME in NAME-HASH.")] = None,
    target: Annotated[Path | None, typer.Option("--dir", help="The fork's folder.")] = None,
    ranks: SameRanks = None,
) -> None:
    """Train a new run from all that RUN had at a step. Run it again to continue the fork."""
    from onward.cli.branch import fork

    fork(folder, step, changes or [], name, target, ranks)


@app.command(epilog="Example: onward rewind runs/config-3fa2c1d9 --step 4000 --skip 200")
def rewind(
    folder: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder.")],
    step: BranchStep,
    skip: Annotated[int, typer.Option(min=0, help="Pass over the data of so many steps.")] = 0,
) -> None:
    """Set aside what came after a step. The run's own command then continues from there."""
    from onward.cli.branch import rewind
    from onward.files import local

    rewind(local(folder, "onward rewind"), step, skip)


@app.command(epilog="Example: onward ls --where 'lr<0.01' --sort -test/accuracy")
def ls(
    runs: Runs = None,
    where: Annotated[
        list[str] | None, typer.Option("--where", "-w", help="Such as status=paused or 'loss<0.1'.")
    ] = None,
    sort: Annotated[
        str, typer.Option(help="A key or a metric. A leading - reverses it.")
    ] = "updated",
    seeds: Annotated[
        bool, typer.Option("--seeds", help="Group runs that differ only by seed.")
    ] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    json: Json = False,
) -> None:
    """List runs, with the config keys that differ and the latest and best metrics."""
    from onward.cli.views.listing import ls

    ls(runs or ["runs"], where or [], sort, seeds, "json" if json else "csv" if csv else "table")


@app.command(epilog="Example: onward show runs/config-3fa2c1d9")
def show(folder: RunPathOrUrl, json: Json = False) -> None:
    """Show a run's attempts, where its time went, why it stopped, and how to continue it."""
    from onward.cli.views.show import show

    show(folder, json)


@app.command(epilog="Example: onward logs -f runs/config-3fa2c1d9")
def logs(
    folder: RunPathOrUrl,
    follow: Follow = False,
    rank: Annotated[list[int] | None, typer.Option(help="Only this rank.")] = None,
    json: Json = False,
) -> None:
    """Print the logs of all ranks, merged by time."""
    from onward.cli.views.logs import logs

    logs(folder, rank or [], follow, json)


@app.command(epilog="Example: onward diff runs/config-3fa2c1d9 runs/config-77b0e412")
def diff(
    a: Annotated[str, typer.Argument(metavar="A")],
    b: Annotated[str, typer.Argument(metavar="B")],
    weights: Annotated[
        bool, typer.Option(help="Also read and compare a checkpoint of each.")
    ] = True,
    json: Json = False,
) -> None:
    """Compare two runs: config, versions, code, logged values and weights."""
    from onward.cli.views.diff import diff

    diff((a, b), weights, json)


@app.command(epilog="Example: onward plot runs/config-* -m loss --log --follow")
def plot(
    runs: Runs = None,
    metric: Annotated[
        list[str] | None, typer.Option("--metric", "-m", help="A name or a glob pattern.")
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="Use a log scale.")] = False,
    x: XAxis = "step",
    smooth: Smooth = 0.0,
    seeds: Seeds = False,
    follow: Follow = False,
    json: Json = False,
) -> None:
    """Draw curves in the terminal."""
    from onward.cli.views.charts import View
    from onward.cli.views.plot import Options, plot

    plot(runs or ["runs"], Options(metric or [], log, follow, json, View(x, smooth, seeds)))


@app.command(epilog="Example: onward report runs/config-* -o report.html")
def report(
    runs: Runs = None,
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("report.html"),
    x: XAxis = "step",
    smooth: Smooth = 0.0,
    seeds: Seeds = False,
) -> None:
    """Write one HTML file that works offline, with curves, differences and pictures."""
    from onward.cli.views.charts import View
    from onward.cli.views.report import report

    report(runs or ["runs"], output, View(x, smooth, seeds))


@app.command(epilog="Example: onward export runs/config-3fa2c1d9 --model ema -o ema.safetensors")
def export(
    folder: RunPathOrUrl,
    output: Annotated[Path | None, typer.Option("--output", "-o")] = None,
    step: Annotated[
        str | None, typer.Option(help="best, last or a number. By default the best, if any.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model's name in `run.track`.")] = None,
    trained: Annotated[
        bool,
        typer.Option("--trained", help="Leave out frozen weights. An adapter gets PEFT's form."),
    ] = False,
) -> None:
    """Write a model's weights as one plain safetensors file."""
    from onward.cli.export import export

    export(folder, output, step, model, trained)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        words = sys.argv[1:]
        if words[:1] == ["run"]:
            from onward.cli.run_settings import split_off

            variables, words[1:] = split_off(words[1:])
            os.environ.update(variables)
        app(words, prog_name="onward")
    except OnwardError as error:
        sys.exit(f"error: {error}")
