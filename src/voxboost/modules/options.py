"""What an accelerated class remembers."""

from typing import NamedTuple


class Options(NamedTuple):
    """Pickled models store these by name, so fields may be added but never renamed or removed."""

    winograd: bool = True
    channels_last: bool = True
    strict: bool = False  # the module's own code must see channels-first tensors
    recomputes: bool = False  # it checkpoints, so some of its code runs again outside its `forward`
