epochs: 100
batch_size: 240
lr: 3.0e-3
temperature: 0.1
