"""A small transformer, and torch's plans for spreading it over a run's mesh."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention

import onward

WORDS, HEAD = 24, 4

# The keywords of `run.mesh` for each plan.
MESHES = {
    "dp": {"dp": -1},
    "fsdp": {"dp": -1},
    "hsdp": {"replicate": 2, "shard": -1, "data": ("replicate", "shard")},
    "fsdp+tp": {"dp": -1, "tp": 2},
    "tp+sp": {"dp": -1, "tp": 2},
    "tp": {"tp": -1},
    "fsdp within nodes": {"nodes": 2, "shard": -1, "data": ("nodes", "shard")},
}
FIVE = ["dp", "fsdp", "hsdp", "fsdp+tp", "tp+sp"]


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.mlp = Attention(width), MLP(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.dropout(self.mlp(self.norm2(x)))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x):
        heads = (f(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.out(
            scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        )


class MLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return self.down(gelu(self.up(x)))


class Transformer(nn.Module):
    """A stage of a pipeline is the same model, less the layers of the other stages."""

    def __init__(self, width=16, depth=2, dropout=0.0):
        super().__init__()
        self.words = nn.Embedding(WORDS, width)
        self.blocks = nn.ModuleDict({str(n): Block(width, dropout) for n in range(depth)})
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, WORDS)

    def forward(self, x):
        x = self.words(x) if self.words else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(self.norm(x)) if self.head else x

    def keep_stage(self, number, count):
        for name in list(self.blocks):
            if int(name) % 2 * count // 2 != number:
                del self.blocks[name]
        if number:
            self.words = None
        if number < count - 1:
            self.norm = self.head = None
        return self


def tensor_parallel(model, mesh, by_sequence):
    between = Shard(1) if by_sequence else Replicate()
    plan = {
        **{f"attention.{name}": ColwiseParallel() for name in "qkv"},
        "attention.out": RowwiseParallel(output_layouts=between),
        "mlp.up": ColwiseParallel(input_layouts=between),
        "mlp.down": RowwiseParallel(output_layouts=between),
    }
    if by_sequence:
        plan |= {"norm1": SequenceParallel(), "norm2": SequenceParallel()}
        plan["attention"] = PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate()
        )
        ends = {
            "words": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "norm": SequenceParallel(),
            "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }
        parallelize_module(model, mesh, ends)
    for block in model.blocks.values():
        parallelize_module(block, mesh, plan)


def shard(model, mesh):
    for block in model.blocks.values():
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def spread(model, mesh, plan):
    if "tp" in plan:
        tensor_parallel(model, mesh["tp"], by_sequence="sp" in plan)
    if "sdp" in plan:
        shard(
            model,
            mesh[{"hsdp": ("replicate", "shard"), "fsdp within nodes": "shard"}.get(plan, "dp")],
        )
    return model


def tokens(count=44, length=8):
    """Each row with its number."""
    rows = torch.randint(WORDS, (count, length + 1), generator=torch.Generator().manual_seed(1))
    return rows[:, :-1], rows[:, 1:], torch.arange(count)


def loss_of(logits, targets):
    return cross_entropy(logits.flatten(0, 1), targets.flatten())


def whole(model):
    """All ranks of its stage must call."""
    tensors = {
        k: x.full_tensor() if hasattr(x, "full_tensor") else x
        for k, x in model.state_dict().items()
    }
    return {key: x.cpu().numpy().copy() for key, x in tensors.items()}


def train(
    plan, *, meta=False, dropout=0.0, width=16, kind="AdamW", every=1, micro=None, **settings
):
    """Gives the weights, the logged rows, and this rank's samples and draws in each step."""
    with onward.start(**{"dir": "run", **settings}) as run:
        mesh = run.mesh(**MESHES[plan])
        with torch.device("meta" if meta else "cpu"):
            model = Transformer(width, dropout=dropout)
        model = run.parallel(spread(model, mesh, plan))
        options = {"momentum": 0.9} if kind == "SGD" else {"eps": 1e-4}
        optimizer = getattr(torch.optim, kind)(model.parameters(), 0.01, foreach=False, **options)
        run.track(model=model, optimizer=optimizer)
        seen = {}
        run.ignore(seen)
        for step in run.steps(onward.Loader(tokens(), 8, micro_batch_size=micro), steps=6):
            for x, y, numbers in step:
                step.backward(loss := loss_of(model(x), y))
                run.log(loss=loss)
                seen.setdefault(step.index, []).append((numbers.tolist(), torch.rand(1).item()))
            run.log(
                samples=step.sum(lambda batch: len(batch[2])),
                sum=step.sum(lambda batch: batch[2].square().sum()),
            )
            if step.every(every):
                optimizer.step(), optimizer.zero_grad()
            if step.every(3):
                with run.evaluate("test", onward.Loader(tokens(7), 4)) as evaluation:
                    for x, y, numbers in evaluation:
                        evaluation.log(loss=loss_of(logits := model(x), y))
                        evaluation.collect(numbers=numbers, logits=logits)
                assert evaluation.results["numbers"].tolist() == list(range(7))
        weights = whole(model)
    onward.dist.barrier()
    return weights, onward.open_run(run.dir).metrics, seen


def pipeline(
    stages=2, *, fsdp=False, norm=False, dropout=0.0, meta=False, kill_at=None, **settings
):
    """Gives the weights of all stages, and the logged rows."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    import toys

    with onward.start(**{"dir": "run", **settings}) as run:
        mesh = run.mesh(pp=stages, dp=-1)
        number, count = mesh["pp"].get_local_rank(), mesh["pp"].size()
        with torch.device("meta" if meta else "cpu"):
            model = Transformer(dropout=dropout)
            for block in model.blocks.values() if norm else ():
                block.norm2 = nn.BatchNorm1d(8)
        model.keep_stage(number, count)
        if fsdp:
            shard(model, mesh["dp"])
        run.parallel(model)
        stage = PipelineStage(model, number, count, run.device, group=mesh["pp"].get_group())
        schedule = ScheduleGPipe(stage, 2, loss_fn=loss_of)
        optimizer = torch.optim.AdamW(onward.decay_groups(model, 0.1), 0.01, eps=1e-4)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(onward.Loader(tokens(), 8), steps=6):
            if step.index == 1 and "1" in model.blocks:
                model.blocks["1"].mlp.up.bias.requires_grad_(False)
            for x, y, _ in step:
                losses = []
                targets = {"target": y, "losses": losses} if stage.is_last else {}
                schedule.step(*[x] * stage.is_first, **targets)
                run.log(loss=torch.stack(losses).mean() if losses else None)
            optimizer.step(), optimizer.zero_grad()
            if step.index == kill_at:
                toys.die()
        weights = {key: x for each in onward.dist.gather(whole(model)) for key, x in each.items()}
    onward.dist.barrier()
    return weights, onward.open_run(run.dir).metrics
