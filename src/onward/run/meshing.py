"""`Meshing`: the mesh of `run.mesh`, and making a model ready to be spread over it."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from onward import active_run
from onward.dist import collectives, mesh, spread, world
from onward.dist.mesh import Mesh
from onward.dist.seeding import generators_kept
from onward.errors import OnwardError, listed
from onward.run.context import Context

logger = logging.getLogger("onward")

_NEVER_DATA = {"tp", "pp", "cp", "sp"}  # A mesh of only these needs no `data=()`.

DataAxes = str | Sequence[str] | None


class Meshing:
    """All ranks must call each method."""

    def __init__(self, context: Context, cleanup: contextlib.ExitStack) -> None:
        """Closing `cleanup` ends the mesh's effect on loaders and on random draws."""
        self._context, self._cleanup = context, cleanup
        self._watching = cleanup.enter_context(contextlib.ExitStack())
        self._materialized = 0
        self._unwritten: list[Any] = []  # The models that the script has yet to initialise.

    def declare(self, sizes: Mapping[str, int], data: DataAxes, *, is_in_use: bool) -> Any:
        """`is_in_use` says that the run has already tracked something, or read a batch."""
        backend, replicas = self._context.backend, self._context.replicas
        if backend is None or backend.meshes is None or replicas is None:
            raise OnwardError(
                "`run.mesh` needs torch, and this run has "
                f"{backend.name if backend else 'no framework'}. With Paddle, every rank holds the "
                "whole model: leave out the mesh, and use `run.parallel`."
            )
        wanted = Mesh(_resolved(sizes), _data_axes(sizes, data))
        if any(each != wanted for each in collectives.gather(wanted)):
            raise OnwardError("The ranks gave `run.mesh` different axes. Give all the same ones.")
        if mesh.is_declared() and wanted.data_ranks != mesh.current().data_ranks:
            raise OnwardError(
                "This mesh shares the batch out in another way than the run's first one does. "
                "A further mesh must have the same ranks along its `data` axes."
            )
        if not mesh.is_declared() and (is_in_use or replicas.models):
            raise OnwardError(
                "`run.mesh` decides which ranks get which samples, so call it right after `start`, "
                "before `run.parallel`, `run.track` and any loop."
            )
        world.group()
        made = backend.meshes.device_mesh(wanted.axes, self._context.device)
        if not mesh.is_declared():
            axes = [wanted.long(wanted.data), *(wanted.long([name]) for name in wanted.axes)]
            needed = (
                each for each in dict.fromkeys(axes) if 1 < wanted.size(each) < world.world_size()
            )
            groups = {each: backend.meshes.subgroup(wanted.partition(each)) for each in needed}
            self._cleanup.enter_context(
                active_run.declaring(mesh=dataclasses.replace(wanted, groups=groups))
            )
            self._cleanup.enter_context(backend.meshes.whole_draws())
            replicas.follow_mesh()
        if world.is_main():
            shape = ", ".join(f"{name}={size}" for name, size in wanted.axes.items())
            logger.info("Mesh: %s. Data axes: %s.", shape, ", ".join(wanted.data) or "none")
        return made

    def prepare(self, model: Any, *, sync: bool) -> None:
        """Put a model that is given to `run.parallel` on the device, with initial values."""
        context, backend = self._context, self._context.backend
        assert backend is not None
        if not (sync or mesh.is_declared()):
            spread.check_peers_share_batch(model, backend)

        def seed(name: str) -> None:
            context.seeder(f"initial/{self._materialized}/{name}")

        with generators_kept():
            how = backend.meshes and backend.meshes.materialize(model, context.device, seed)
        if how and backend.meshes:
            self._materialized += 1
            self._cleanup.enter_context(backend.meshes.whole_draws())
            self._unwritten.append(model)
            if world.is_main():
                name = type(model).__name__
                logger.info("This %s was on the meta device. Its values are from %s.", name, how)
        if not backend.sync.is_sharded(model):
            backend.devices.place(model, context.device)

    def before_use(self) -> None:
        """The models are about to be used, so no script or checkpoint will fill them now."""
        if self._context.backend is None or (meshes := self._context.backend.meshes) is None:
            return
        self._watching.close()
        self._watching.enter_context(meshes.pipelines_watched(self._note_pipeline))
        while self._unwritten:
            if names := meshes.without_values(model := self._unwritten.pop()):
                raise OnwardError(
                    f"This {type(model).__name__} was built on the meta device, and nothing has "
                    f"given values to {listed(names, 3)}. Set them in a method `reset_parameters` "
                    "of their layer, or in a method `init_weights` of the model."
                )

    def _note_pipeline(self, ranks: list[int]) -> None:
        if problem := spread.unshared_batch("pipeline", ranks):
            self._context.findings.notice("ranks", "pipeline", problem)


def _resolved(sizes: Mapping[str, int]) -> dict[str, int]:
    """A single process holds the whole model, so there each axis has one rank."""
    ranks, given = world.world_size(), ", ".join(f"{k}={v!r}" for k, v in sizes.items())
    rest = [name for name, size in sizes.items() if size == -1]
    are_sizes = all(type(size) is int and (size > 0 or size == -1) for size in sizes.values())
    if not sizes or not are_sizes or len(rest) > 1:
        raise OnwardError(
            f"`run.mesh({given})` needs a number of ranks for each axis, as in `dp=-1, tp=2`. One "
            "axis may have -1, for the rest of the ranks."
        )
    if ranks == 1:
        return dict.fromkeys(sizes, 1)
    fixed = abs(math.prod(sizes.values()))
    if ranks % fixed or (ranks != fixed and not rest):
        raise OnwardError(
            f"`run.mesh({given})` needs {'a multiple of ' * len(rest)}{fixed} ranks, and there are "
            f"{ranks}. Launch with `onward run -n {fixed}`, or change the axes."
        )
    return {name: ranks // fixed if size == -1 else size for name, size in sizes.items()}


def _data_axes(sizes: Mapping[str, int], data: DataAxes) -> tuple[str, ...]:
    if data == "dp" and _NEVER_DATA.issuperset(sizes):
        return ()
    names = (data,) if isinstance(data, str) else tuple(data or ())
    if unknown := [name for name in names if name not in sizes]:
        raise OnwardError(
            f"`data` names the axes that share out the batch, and the mesh has no {unknown[0]!r}. "
            f"It has {listed(sizes)}. Pass one or several of those as `data`, or `data=()`."
        )
    return tuple(name for name in sizes if name in names)
