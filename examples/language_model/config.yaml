model: distilbert/distilgpt2  # A name on the Hugging Face hub, or a folder.
steps: 30
batch_size: 8
micro_batch_size: 4
max_tokens: 64
test_paragraphs: 48
lr: 1e-4
max_grad_norm: 1.0
