seed: 0
epochs: 20
batch_size: 64
lr: 5e-3
weight_decay: 0.05
model:
  width: 32
  dropout: 0.2

onward:
  best: max test/accuracy
