# A tiny MPT for an unmodified llm-foundry. The `compile_once` line is all that the library needs.
#
#   composer -n 2 -m llmfoundry.cli.cli train examples/llm_foundry.yaml variables.data_local=/path/to/mds
#
# The data is a tokenized streaming dataset with `train` and `val` splits, as `llmfoundry data_prep` writes it.
algorithms:
  compile_once: {}

variables:
  data_local: ./data
  tokenizer: openai-community/gpt2
  vocab_size: 50368
  max_seq_len: 32

max_seq_len: ${variables.max_seq_len}
seed: 17
precision: fp32

model:
  name: mpt_causal_lm
  init_device: cpu
  d_model: 64
  n_heads: 4
  n_layers: 2
  expansion_ratio: 2
  max_seq_len: ${variables.max_seq_len}
  vocab_size: ${variables.vocab_size}
  # These two run on any machine. On GPUs, `flash` and `fused_crossentropy` bring in Triton kernels.
  attn_config:
    attn_impl: torch
  loss_fn: torch_crossentropy

tokenizer:
  name: ${variables.tokenizer}
  kwargs:
    model_max_length: ${variables.max_seq_len}

train_loader:
  name: text
  dataset:
    local: ${variables.data_local}
    split: train
    shuffle: true
    max_seq_len: ${variables.max_seq_len}
  drop_last: true
  num_workers: 1

eval_loader:
  name: text
  dataset:
    local: ${variables.data_local}
    split: val
    shuffle: false
    max_seq_len: ${variables.max_seq_len}
  drop_last: false
  num_workers: 1

optimizer:
  name: decoupled_adamw
  lr: 1.0e-3
  weight_decay: 0.0

scheduler:
  name: constant_with_warmup
  t_warmup: 1ba

max_duration: 4ba
eval_interval: 2ba
global_train_batch_size: 8
device_train_microbatch_size: 2
device_eval_batch_size: 4
progress_bar: false
log_to_console: true
