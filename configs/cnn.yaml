# python examples/lightning_cli.py fit --config configs/cnn.yaml
seed_everything: 0
model:
  class_path: overfit_lightning.demo.CNN
data:
  class_path: overfit_lightning.demo.DigitsDataModule
trainer:
  max_epochs: 30
  callbacks:
    - class_path: overfit_lightning.GapMonitor
    - class_path: overfit_lightning.DivergenceEarlyStopping
      init_args:
        monitor: val_acc
        rule:
          class_path: overfit_lightning.rules.Patience
          init_args: {patience: 8}
    - class_path: overfit_lightning.DropoutScheduler
      init_args:
        schedule: {0: 0.1, 5: 0.3, 10: 0.5}
    - class_path: overfit_lightning.WeightDecayScheduler
      init_args:
        schedule: 0.05
    - class_path: overfit_lightning.Mixup
      init_args: {alpha: 0.4, mode: cutmix, p: 0.3}
    - class_path: overfit_lightning.WeightPenalty
      init_args: {group_lasso: 1.0e-4, group_dim: 0}
