"""A GAN for 8x8 digits, with a moving average of its generator."""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus

import onward


def mlp(inputs, outputs):
    hidden = (nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2))
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


def energy_distance(a, b):
    """0 if two sets of samples have one distribution."""
    return 2 * torch.cdist(a, b).mean() - torch.cdist(a, a).mean() - torch.cdist(b, b).mean()


def main():
    config = onward.parse_args("config.yaml")
    with onward.start(config) as run:
        digits = torch.tensor(load_digits().data / 16, dtype=torch.float32)
        generator = run.parallel(mlp(config.latent, 64).append(nn.Sigmoid()))
        critic = run.parallel(mlp(64, 1))
        ema = copy.deepcopy(generator).requires_grad_(False)
        for_generator, for_critic = (
            torch.optim.Adam(model.parameters(), config.lr, (0.5, 0.999))
            for model in (generator, critic)
        )
        run.track(
            generator=generator, critic=critic, ema=ema, optimizers=[for_generator, for_critic]
        )
        fixed = torch.randn(500, config.latent, device=run.device)

        def fakes(like):
            return generator(torch.randn(len(like), config.latent, device=run.device))

        for step in run.steps(onward.Loader(digits, config.batch_size), steps=config.steps):
            for_critic.zero_grad()
            for real in step:
                loss = (
                    softplus(-critic(real)).mean() + softplus(critic(fakes(real).detach())).mean()
                )
                step.backward(loss)
                run.log(critic=loss)
            for_critic.step()

            for_generator.zero_grad()
            critic.requires_grad_(False)
            for real in step:  # A second pass: the same micro-batches, and other noise.
                loss = softplus(-critic(fakes(real))).mean()
                step.backward(loss)
                run.log(generator=loss)
            critic.requires_grad_(True)
            for_generator.step()

            for mean, latest in zip(ema.parameters(), generator.parameters(), strict=True):
                mean.lerp_(latest.detach(), 1 - config.ema)
            if step.every(500):
                samples = ema(fixed).cpu()
                run.log(distance=energy_distance(samples, digits))
                run.log_image("samples", samples[:64].view(-1, 1, 8, 8))


if __name__ == "__main__":
    main()
