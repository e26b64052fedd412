# The callbacks of ol.guard():  python examples/lightning_cli.py fit --config configs/guard.yaml
seed_everything: 0
model:
  class_path: overfit_lightning.demo.MLP
data:
  class_path: overfit_lightning.demo.DigitsDataModule
trainer:
  max_epochs: 100
  callbacks:
    - class_path: overfit_lightning.GapMonitor
    - class_path: overfit_lightning.AutoRegularizer
    - class_path: overfit_lightning.WeightAverager
    - class_path: overfit_lightning.DivergenceEarlyStopping
