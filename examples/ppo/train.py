"""PPO on gymnasium's CartPole. An epoch is a rollout on each rank, and the updates from those."""

import collections
from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import onward


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy, self.value = (
            nn.Sequential(
                nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)
            )
            for n in (2, 1)
        )

    def forward(self, observations):
        return Categorical(logits=self.policy(observations)), self.value(observations)[..., 0]


@torch.no_grad()
def rollout(agent, env, episode, returns, config):
    """Play on from where the last rollout ended. Gives a tensor for each part of a transition."""
    transitions = []
    for _ in range(config.rollout):
        policy, value = agent(observation := torch.tensor(episode.observation))
        action = policy.sample()
        episode.observation, reward, has_fallen, is_cut, _ = env.step(action.item())
        following = 0.0 if has_fallen else agent.value(torch.tensor(episode.observation)).item()
        error, has_ended = reward + config.gamma * following - value, has_fallen or is_cut
        transitions.append((observation, action, policy.log_prob(action), value, error, has_ended))
        episode.total += reward
        if has_ended:
            returns.append(episode.total)
            episode.observation, episode.total = env.reset()[0], 0.0
    advantages = [torch.tensor(0.0)]
    for *_, error, has_ended in reversed(transitions):
        advantages.append(error + config.gamma * config.gae * (not has_ended) * advantages[-1])
    columns = list(zip(*transitions, strict=True))[:4]
    return *map(torch.stack, columns), torch.stack(advantages[:0:-1])


def ppo_loss(agent, observations, actions, old_log_probs, old_values, advantages, clip):
    policy, values = agent(observations)
    ratio = (policy.log_prob(actions) - old_log_probs).exp()
    scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = torch.minimum(ratio * scaled, ratio.clamp(1 - clip, 1 + clip) * scaled)
    return 0.5 * (values - old_values - advantages).square().mean() - gain.mean()


config = onward.parse_args("config.yaml")
with onward.start(config, device="cpu") as run:
    env = gymnasium.make("CartPole-v1")
    episode = SimpleNamespace(
        observation=env.reset(seed=run.seed + onward.dist.rank())[0], total=0.0
    )
    agent, returns = run.parallel(Agent()), collections.deque(maxlen=20)
    optimizer = torch.optim.Adam(agent.parameters(), config.lr)
    run.track(agent=agent, optimizer=optimizer, env=env, episode=episode, returns=returns)

    for _ in run.epochs(config.rollouts):
        experience = rollout(agent, env, episode, returns, config)
        for _ in range(config.passes):
            for rows in torch.randperm(config.rollout).split(config.batch_size):
                loss = ppo_loss(agent, *(part[rows] for part in experience), config.clip)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        run.log(mean_return=np.mean(returns) if returns else None)
