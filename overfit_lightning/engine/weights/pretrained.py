"""Tells trained weights from freshly initialised ones."""

from torch import nn

from overfit_lightning.engine.weights import shards

_MAX_SIDE = 512


def looks_pretrained(model: nn.Module) -> bool:
    """Whether most of the weights are in matrices that no initialiser would have drawn.

    Initialisers draw entries independently, which leaves a matrix's rows uncorrelated.
    """
    trained = total = 0
    for parameter in model.parameters():
        if nn.parameter.is_lazy(parameter) or parameter.ndim < 2:
            continue
        if not shards.holds_real_numbers(parameter):  # only trained weights get quantised
            trained, total = trained + parameter.numel(), total + parameter.numel()
            continue
        matrix = shards.whole(parameter).detach().flatten(1)[:_MAX_SIDE, :_MAX_SIDE].float().cpu()
        rows, columns = matrix.shape
        if min(rows, columns) < 8:
            continue
        unit = nn.functional.normalize(matrix, dim=1)
        overlap = (unit @ unit.T).fill_diagonal_(0).square().sum() / (rows * (rows - 1))
        # Independent rows overlap by 1 / columns, give or take 2 / rows of that.
        trained += parameter.numel() * bool(overlap * columns > 1.15 + 8 / rows)
        total += parameter.numel()
    return trained > total / 2
