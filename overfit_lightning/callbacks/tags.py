"""The names under which the monitor files its values."""

import re
from collections import Counter
from collections.abc import Collection

from overfit_lightning.curves.names import split_loader, stem

_OWN_TAG = re.compile(r"(monitor\d+/)?(gap|relative_gap|curves|regularization)/")


def is_own_tag(key: str) -> bool:
    return bool(_OWN_TAG.match(key))


def short_names(keys: Collection[str]) -> dict[str, str]:
    """``val_loss`` becomes ``loss``, unless two metrics would then share a name."""
    uses = Counter(map(stem, keys))
    return {key: stem(key) if uses[stem(key)] == 1 else split_loader(key)[0] for key in keys}
