"""Fine-tune a small GPT-2 on the Python language reference, which ships with Python."""

import math
import random
from pydoc_data.topics import topics

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

import onward


def paragraphs():
    parts = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    return sorted(part for part in parts if len(part) > 100 and part.endswith("."))


def targets(batch):
    return (~batch.is_padding[:, 1:]).sum()


def summed_loss(model, batch):
    real = ~batch.is_padding
    logits = model(batch.values, attention_mask=real).logits
    predicted = real[:, 1:]
    return cross_entropy(logits[:, :-1][predicted], batch.values[:, 1:][predicted], reduction="sum")


def evaluate(run, model, loader):
    with run.evaluate("test", loader) as evaluation:
        for batch in evaluation:
            evaluation.log(loss=summed_loss(model, batch) / targets(batch), weight=targets(batch))
    run.log({"test/perplexity": math.exp(evaluation.results["loss"])})


def main():
    config = onward.parse_args("config.yaml")
    with onward.start(config) as run:
        with onward.dist.main_first():  # One rank downloads, and the others find it in the cache.
            tokenizer = AutoTokenizer.from_pretrained(config.model)
            model = AutoModelForCausalLM.from_pretrained(config.model).train()
        encoded = tokenizer(paragraphs(), truncation=True, max_length=config.max_tokens)
        samples = [torch.tensor(ids) for ids in encoded["input_ids"]]
        random.shuffle(samples)
        options = {"micro_batch_size": config.micro_batch_size, "collate_fn": onward.pad}
        train = onward.Loader(samples[config.test_paragraphs :], config.batch_size, **options)
        test = onward.Loader(samples[: config.test_paragraphs], config.batch_size, **options)

        model = run.parallel(model)
        optimizer = torch.optim.AdamW(onward.decay_groups(model, 0.01), fused=True)
        run.track(model=model, optimizer=optimizer)
        schedule = onward.warmup_cosine(config.lr, steps=config.steps, warmup=config.steps // 10)

        evaluate(run, model, test)
        for step in run.steps(train, steps=config.steps):
            tokens = step.sum(targets)  # So that each token counts the same, in any micro-batch.
            for batch in step:
                loss = summed_loss(model, batch)
                step.backward(loss, over=tokens)
                run.log(loss=loss / targets(batch), weight=targets(batch))
            run.log(norm=torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm))
            onward.set_lr(optimizer, schedule(step.index))
            optimizer.step()
            optimizer.zero_grad()
        evaluate(run, model, test)

        if onward.dist.is_main():  # `onward export RUN -o RUN/hub/model.safetensors` completes it.
            model.config.save_pretrained(run.dir / "hub")
            tokenizer.save_pretrained(run.dir / "hub")


if __name__ == "__main__":
    main()
