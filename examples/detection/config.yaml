steps: 2500
batch_size: 32
lr: 2e-3
canvases: {train: 20000, test: 300}
model: {width: 64, queries: 6}
loss_weights: {label: 1, box: 5}
