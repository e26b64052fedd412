"""How strongly each of the policy's remedies acts."""

from dataclasses import asdict, dataclass

from overfit_lightning.curves.arguments import require_number

# A ceiling on a step's decay per unit of learning rate, which keeps a low rate from being swamped.
MAX_COEFFICIENT = 10.0


@dataclass(frozen=True)
class Strengths:
    """The defaults leave a model as its author set it.

    Attributes:
        dropout: The least rate for every dropout layer, or the rate of added dropout.
        own_dropout: The share of the model's own rates to keep.
        decay: The share that an epoch at the peak learning rate takes off the weights.
        sparsity: The step towards zero that such an epoch moves each weight of the first layer,
            as a share of that layer's typical weight.
        embedding_decay: As ``decay``, and on top of it, for embeddings.
        noise: The deviation of noise on the inputs, as a share of their own.
        shifts: The share of the rows that are moved.
        flips: The share of the rows that are mirrored.
    """

    dropout: float = 0.0
    own_dropout: float = 1.0
    decay: float = 0.0
    sparsity: float = 0.0
    embedding_decay: float = 0.0
    noise: float = 0.0
    shifts: float = 0.0
    flips: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_number(name, value, high=0.95 if name == "dropout" else 1)

    def changed(self) -> dict[str, float]:
        usual = asdict(Strengths())
        return {name: value for name, value in vars(self).items() if value != usual[name]}
