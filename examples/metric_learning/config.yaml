iterations: 600
validate_every: 200
batch_size: 64
data:
  base: {rows: [1200, 1797], digits: [0, 1, 2, 3, 4, 5, 6], noise: 0}
  train: {rows: [0, 1200], noise: 0.15}
  validation:
    - {name: seen}
    - {name: noisy, noise: 0.3}
    - {name: unseen, digits: [7, 8, 9]}
model:
  base:
    optimizer: {type: SGD, lr: 0.05, momentum: 0.9, weight_decay: 5e-4}
    scheduler: {type: MultiStepLR, milestones: [400, 520], gamma: 0.1}
  backbone:
    net: {type: Backbone, features: 32}
  head:
    net: {type: CosineMargin, features: 32, scale: 8, margin: 0.3}
    optimizer: {lr: 0.1}

onward:
  best: max noisy/auc
