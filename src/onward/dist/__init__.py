"""Ranks and collectives. They also work in one process, and make the process group if needed."""

from onward.dist.collectives import barrier, broadcast, gather, main_first
from onward.dist.printing import print
from onward.dist.reduce import mean, sum
from onward.dist.world import is_distributed, is_main, is_node_main, local_rank, rank, world_size

__all__ = [
    "barrier",
    "broadcast",
    "gather",
    "is_distributed",
    "is_main",
    "is_node_main",
    "local_rank",
    "main_first",
    "mean",
    "print",
    "rank",
    "sum",
    "world_size",
]
