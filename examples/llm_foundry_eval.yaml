# llm-foundry's eval command takes no algorithms, so here the library is a callback.
#
#   composer -n 2 -m llmfoundry.cli.cli eval examples/llm_foundry_eval.yaml variables.checkpoint=/path/to/model.pt
callbacks:
  compile_once: {}

variables:
  checkpoint: ./checkpoints/latest-rank0.pt
  data_local: ./data
  tokenizer: openai-community/gpt2
  vocab_size: 50368

max_seq_len: 32
precision: fp32
device_eval_batch_size: 4
python_log_level: warning

models:
  - model_name: tiny-mpt
    load_path: ${variables.checkpoint}
    tokenizer:
      name: ${variables.tokenizer}
    model:
      name: mpt_causal_lm
      init_device: cpu
      d_model: 64
      n_heads: 4
      n_layers: 2
      expansion_ratio: 2
      max_seq_len: ${max_seq_len}
      vocab_size: ${variables.vocab_size}
      attn_config:
        attn_impl: torch
      loss_fn: torch_crossentropy

eval_loader:
  name: text
  dataset:
    local: ${variables.data_local}
    split: val
    shuffle: false
    max_seq_len: ${max_seq_len}
  drop_last: false
  num_workers: 1
