# python examples/lightning_trainer.py fit --config examples/lightning_cli.yaml
seed_everything: 0
trainer:
  max_epochs: 1
  enable_checkpointing: false
  callbacks:
    - class_path: compile_once.callbacks.lightning.CompileOnce
      init_args:
        warmup: true
