"""Writes `reference.md` from the docstrings: `make reference`. A test checks that it is current."""

import inspect
import pydoc
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).with_name("reference.md")
TOPICS = {
    "The run": "start Run Step run.evaluation.Evaluation open_run rundir.stored_run.StoredRun",
    "Configs": "load_config parse_args Config merge fill build",
    "Data": "Loader Shards Mix cycle pad Padded",
    "Logs and metrics": "metrics.log.Log MetricLog Meter accuracy setup_logging",
    "Optimizers": "set_lr decay_groups orthogonal_ schedules.warmup_cosine schedules.warmup_linear "
    "schedules.warmup_constant schedules.warmup_step schedules.warmup_stable_decay",
    "Files": "save load",
    "Ranks": "dist.rank dist.world_size dist.local_rank dist.is_distributed dist.is_main "
    "dist.is_node_main dist.mean dist.sum dist.gather dist.broadcast dist.barrier dist.main_first "
    "dist.print",
    "Errors": "OnwardError ConfigError CheckpointError",
}
MADE_BY_ONWARD = ("Run", "Step", "Evaluation", "Log", "StoredRun")
LISTS = ("Args", "Attributes", "Raises")


def entries(topic):
    """Each object's name and the object, each followed by its public methods and properties."""
    for path in TOPICS[topic].split():
        entry = pydoc.locate(f"onward.{path}")
        is_public = path.count(".") < 2
        yield (name := path if is_public else path.rpartition(".")[2]), entry
        for key, member in vars(entry).items() if inspect.isclass(entry) else ():
            is_code = inspect.isfunction(member) or isinstance(member, property)
            if is_code and member.__doc__ and (key == "__call__" or not key.startswith("_")):
                yield f"{name}.{key}", member


def arguments(name, entry):
    """Those that a user passes. None for what is not called."""
    if isinstance(entry, property) or name in MADE_BY_ONWARD or name.endswith("Error"):
        return None
    given = inspect.signature(entry).parameters.values()
    shown = (each for each in given if each.name != "self" and each.name[0] != "_")
    return inspect.Signature([each.replace(annotation=each.empty) for each in shown])


def markdown(docstring):
    text, *rest = re.split(r"(?m)^(Args|Attributes|Returns|Yields|Raises|Examples):\n", docstring)
    parts = [text.strip()]
    for title, indented in zip(rest[::2], rest[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title == "Examples":
            parts.append(f"```pycon\n{body}\n```")
        elif title in LISTS:
            items = re.sub(r"(?m)^([*\w, ]*\w):", r"- `\1`:", re.sub(r"(?m)^ +", "\t", body))
            parts += [f"**{title.replace('Args', 'Arguments')}**", items.replace("\t", "  ")]
        else:
            parts.append(f"**{title}** {body}")
    return "\n\n".join(parts)


def page():
    links = ", ".join(f"[{x.lower()}](#{x.lower().replace(' ', '-')})" for x in TOPICS)
    parts = [
        "# Reference",
        f"`make reference` writes this page from the docstrings. Its parts:\n{links}.",
    ]
    for topic in TOPICS:
        parts.append(f"## {topic}")
        for name, entry in entries(topic):
            is_member = name[0].isupper() and "." in name
            signature = arguments(name, entry)
            parts.append(f"{'####' if is_member else '###'} `{name}`")
            parts += (
                []
                if signature is None
                else [f"```text\n{name.removesuffix('.__call__')}{signature}\n```"]
            )
            parts.append(markdown(inspect.getdoc(entry)))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
