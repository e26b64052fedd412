"""Run a YAML file from configs/:  python examples/lightning_cli.py fit --config configs/mlp.yaml"""

from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI()
