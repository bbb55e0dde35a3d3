data: /usr/share/datasets/fashion-mnist  # Debian: apt install dataset-fashion-mnist
epochs: 6
batch_size: 128
lr: 4e-3
weight_decay: 0.05
model:
  width: 16
  hidden: 128
  dropout: 0.25

onward:
  ignore: [data]
