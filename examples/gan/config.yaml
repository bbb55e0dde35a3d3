steps: 4000
batch_size: 64
latent: 16
lr: 1e-3
ema: 0.995
