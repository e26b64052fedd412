# ol.guard() as one callback:  python examples/lightning_cli.py fit --config configs/guard.yaml
seed_everything: 0
model:
  class_path: overfit_lightning.demo.MLP
data:
  class_path: overfit_lightning.demo.DigitsDataModule
trainer:
  max_epochs: 100
  callbacks:
    - class_path: overfit_lightning.Guard
      init_args:
        monitor: val_loss
