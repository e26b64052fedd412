# python examples/lightning_cli.py fit --config configs/mlp.yaml
seed_everything: 0
model:
  class_path: overfit_lightning.demo.MLP
data:
  class_path: overfit_lightning.demo.DigitsDataModule
trainer:
  max_epochs: 60
  callbacks:
    - class_path: overfit_lightning.GapMonitor
    - class_path: overfit_lightning.DivergenceEarlyStopping
    - class_path: overfit_lightning.DropoutScheduler
      init_args:
        schedule:
          class_path: overfit_lightning.schedules.Exponential
          init_args: {start: 0.0, end: 0.5}
    - class_path: overfit_lightning.WeightDecayScheduler
      init_args:
        interval: step
        schedule:
          class_path: overfit_lightning.schedules.Cosine
          init_args: {start: 0.01, end: 0.4}
