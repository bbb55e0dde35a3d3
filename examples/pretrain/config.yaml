data: pretrain-data  # It is written at the first launch.
context: 128
width: 128
layers: 2
steps: 600
batch_size: {first: 8, last: 32, ramp_steps: 200}
code_share: {first: 0.25, last: 0.75, from_step: 400}
lr: 0.003
num_workers: 0
