"""Pre-train a small GPT on bytes from shards, with a batch ramp and a change of mixture.

The prose is the Python language reference, and the code is Python's own library.
"""

import json
import math
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import onward

END = 256  # The token that follows each document.


def write_shards(folder):
    """Stands in for a download. The last file of each source is for testing."""
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    texts = {"prose": topics.values(), "code": [path.read_text("utf-8") for path in library]}
    draft = folder.with_name(f"{folder.name}.partial")
    draft.mkdir(parents=True, exist_ok=True)
    for source, each in texts.items():
        parts = dict.fromkeys(part for text in each for part in text.split("\n\n"))
        lines = [json.dumps({"text": part}) + "\n" for part in parts]
        for number, name in enumerate([*(f"train-{n:02d}" for n in range(15)), "test"]):
            (draft / f"{source}-{name}.jsonl").write_text("".join(lines[number::16]))
    draft.rename(folder)


def tokenize(records):
    return [[*record["text"].encode(), END] for record in records]


class GPT(nn.Module):
    def __init__(self, context, width, layers):
        super().__init__()
        self.tokens, self.places = nn.Embedding(END + 1, width), nn.Embedding(context, width)
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, END + 1))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places.weight[: tokens.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def bits_per_byte(model, rows):
    return cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()) / math.log(2)


def main():
    config = onward.parse_args("config.yaml")
    ramp, share = config.batch_size, config.code_share

    def batch_size(step):
        return ramp.first + (ramp.last - ramp.first) * min(step, ramp.ramp_steps) // ramp.ramp_steps

    def weights(step):
        code = share.first if step < share.from_step else share.last
        return [1 - code, code]

    def shards(pattern):
        return onward.Shards(
            Path(config.data, pattern), transform=tokenize, pack=config.context + 1
        )

    with onward.start(config) as run:
        with onward.dist.main_first():
            if not Path(config.data).exists():
                write_shards(Path(config.data))
        data = onward.Mix([shards("prose-train-*"), shards("code-train-*")], weights)
        loader = onward.Loader(data, batch_size, num_workers=config.num_workers)

        model = run.parallel(GPT(config.context, config.width, config.layers))
        optimizer = torch.optim.AdamW(onward.decay_groups(model, 0.1), betas=(0.9, 0.95))
        run.track(model=model, optimizer=optimizer)
        schedule = onward.warmup_cosine(config.lr, steps=config.steps, warmup=config.steps // 20)

        for step in run.steps(loader, steps=config.steps):
            for rows in step:
                step.backward(loss := bits_per_byte(model, rows))
                run.log(loss=loss)
            # The sum of the tokens shows that a step has the same ones on any number of ranks.
            run.log(rows=step.sum(len), token_sum=step.sum(torch.sum))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            onward.set_lr(optimizer, schedule(step.index))
            optimizer.step()
            optimizer.zero_grad()
            for source in ("prose", "code") if step.every(200) else ():
                with run.evaluate(source, onward.Loader(shards(f"{source}-test*"), 64)) as test:
                    for rows in test:
                        test.log(bits_per_byte=bits_per_byte(model, rows))


if __name__ == "__main__":
    main()
