epochs: 40
batch_size: 64
lr: 3e-3
weight_decay: 0.05
model: {patch: 4, width: 48, depth: 2, heads: 4, dropout: 0.1}
