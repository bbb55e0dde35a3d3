"""Starting ranks with torchrun's agent, in this process."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed import run
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import registry, utils

from onward.backends import handshake, network
from onward.backends.protocol import KeyValueStore
from onward.backends.torch.group import Store, dist
from onward.errors import OnwardError

# It gets the launchers' store, this machine's number, the number of machines and the master's name.
OnRendezvous = Callable[[KeyValueStore, int, int, str], None]

_DEFAULT_PORT = 29500  # torchrun's.
_MEETING_SECONDS = 600  # As long as torchrun waits for the other machines.


class Torchrun:
    """Starts this machine's ranks, once for each attempt.

    The launchers of several machines stay connected from one attempt to the next. Otherwise a quick
    launcher could connect to the store that a slower one is just closing.
    """

    def __init__(self, options: Sequence[str], on_rendezvous: OnRendezvous | None = None) -> None:
        """`on_rendezvous` is called whenever the launchers have met, before the ranks start."""
        # The agent's notices and its table of failures would bury the script's traceback.
        if "TORCH_LOGS" not in os.environ:
            for name in list(logging.root.manager.loggerDict):
                if name.startswith(("torch.distributed.elastic", "torch.distributed.run")):
                    logging.getLogger(name).setLevel(logging.CRITICAL)
        # Each attempt's ranks make a store of their own, in which no key is left from the last.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        arguments = run.parse_args([*options, "no-script"])
        arguments.master_port = arguments.master_port or _DEFAULT_PORT
        self._config = run.config_from_args(arguments)[0]
        self._on_rendezvous = on_rendezvous
        self._handler: rendezvous.RendezvousHandler | None = None

    def run(self, command: Sequence[str], log_folder: str) -> dict[int, int]:
        """Run `command` as each rank, and wait for the ranks of this machine to end.

        Call this from a thread other than the main one. The agent then installs no signal handlers,
        and the caller keeps its own.

        Returns:
            The exit status of each rank that failed, by rank, in the order in which they failed.
        """
        config = self._config
        try:
            self._handler = self._handler or registry.get_rendezvous_handler(_parameters(config))
            spec = WorkerSpec(
                role=config.role,
                local_world_size=config.nproc_per_node,
                rdzv_handler=_FreshRendezvous(self._handler, self._on_rendezvous),
                entrypoint=command[0],
                args=tuple(command[1:]),
                max_restarts=0,
                monitor_interval=config.monitor_interval,
            )
            result = _Agent(spec, DefaultLogsSpecs(log_folder)).run()
        except (rendezvous.RendezvousError, RuntimeError, TimeoutError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise OnwardError(
                f"The launchers could not meet at {config.rdzv_endpoint}: {cause}\nStart the "
                "command on every machine, with an address of machine 0 that all can reach."
            ) from error
        if result is None:  # The job has ended, and never needed this spare machine.
            return {}
        failures = sorted(result.failures.items(), key=lambda item: item[1].timestamp)
        return {rank: failure.exitcode for rank, failure in failures}

    def reconnect(self) -> None:
        """The launchers' store is gone. The next attempt waits for a new one in its place."""
        self._handler = None

    def close(self) -> None:
        """Tell spare machines that the job has ended."""
        if self._handler is not None:
            with contextlib.suppress(RuntimeError):  # The store's host may have left already.
                self._handler.shutdown()


def _parameters(config: Any) -> rendezvous.RendezvousParameters:
    local_addr, options = config.local_addr, dict(config.rdzv_configs)
    is_over_tcp = config.rdzv_backend == "c10d" and options.get("store_type", "tcp") == "tcp"
    # torchrun goes by the hostname to tell others its address, and to see if it is the endpoint.
    if is_over_tcp and network.hostname_is_loopback():
        host = utils.parse_rendezvous_endpoint(config.rdzv_endpoint, default_port=0)[0]
        if not network.is_loopback(address := network.address_towards(host)):
            local_addr = local_addr or address
            if address == host:
                options.setdefault("is_host", True)
    return rendezvous.RendezvousParameters(
        backend=config.rdzv_backend,
        endpoint=config.rdzv_endpoint,
        run_id=config.run_id,
        min_nodes=config.min_nodes,
        max_nodes=config.max_nodes,
        local_addr=local_addr,
        **options,
    )


class _Agent(LocalElasticAgent):
    def _exit_barrier(self) -> None:
        """Do not wait for the other machines to succeed. The caller also hears if they fail."""


class _FreshRendezvous(rendezvous.RendezvousHandler):
    """Another handler's rendezvous, with keys and a port for the ranks that are new each time."""

    def __init__(
        self, inner: rendezvous.RendezvousHandler, on_rendezvous: OnRendezvous | None
    ) -> None:
        self._inner, self._on_rendezvous = inner, on_rendezvous

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        met = self._inner.next_rendezvous()
        assert met.bootstrap_store_info is not None
        node, nodes, master = met.rank, met.world_size, met.bootstrap_store_info.master_addr
        prefix = handshake.fresh_prefix(Store(met.store), node, nodes, _MEETING_SECONDS)
        store = dist.PrefixStore(prefix, met.store)
        if self._on_rendezvous is not None:
            self._on_rendezvous(Store(store), node, nodes, master)
        for_ranks = rendezvous.RendezvousStoreInfo.build(node, store, local_addr=master)
        return rendezvous.RendezvousInfo(store, node, nodes, for_ranks)

    def get_backend(self) -> str:
        return self._inner.get_backend()

    def get_run_id(self) -> str:
        return self._inner.get_run_id()

    def num_nodes_waiting(self) -> int:
        return self._inner.num_nodes_waiting()

    def is_closed(self) -> bool:
        return self._inner.is_closed()

    def set_closed(self) -> None:
        self._inner.set_closed()

    def shutdown(self) -> bool:
        return self._inner.shutdown()
