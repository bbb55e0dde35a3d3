"""A training script with one flaw, which its `flaw` key chooses, for the commands to find."""

SCRIPT = """
import copy, os, time, numpy as np, torch, onward

config = onward.parse_args({"flaw": "none", "gone": 1})
with onward.start(config, checkpoint_every=4, mirror="copies") as run:
    x = torch.randn(64, 3)
    x[37] = 1000 if config.flaw == "sample" else 1
    model = run.parallel(torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(3, 3)))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    ema, rng, began = copy.deepcopy(model), np.random.default_rng(0), 0.0
    meter, taken, timers = onward.Meter(), 0, {"elapsed": 0.0}
    objects = dict(timers=timers, model=model, optimizer=optimizer, scheduler=scheduler)
    objects |= dict(ema=ema, rng=rng)
    run.track(**{name: thing for name, thing in objects.items() if name != config.flaw})
    del objects
    for step in run.steps(onward.Loader(x, 4, micro_batch_size=2), epochs=1):
        for batch in step:
            noise = os.getpid() * 1e-5 * (config.flaw == "kernel")
            noise += onward.dist.world_size() ** 4 * (config.flaw == "ranks")
            noise += taken * (config.flaw == "counter")
            loss = (model(batch) + rng.random() * (config.flaw == "rng") + noise).square().mean()
            step.backward(loss)
            run.log(loss=loss)
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
        ema[1].weight.data.lerp_(model[1].weight.data, 0.1)
        if config.flaw == "meters":
            meter.update(loss.item())
            timers["elapsed"] += time.time() - began
            run.log(smooth_loss=meter.mean, samples_per_day=3e5 / (time.time() - began))
        began, taken = time.time(), taken + 1
"""
