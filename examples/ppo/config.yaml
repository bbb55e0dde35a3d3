rollouts: 60
rollout: 512
passes: 8
batch_size: 128
lr: 1.0e-3
gamma: 0.98
gae: 0.9
clip: 0.2
