"""The lowerings, by topic. Importing this package registers them."""

from tilewright.frontends.torch.operators import (
    arithmetic,
    attention,
    experts,
    generators,
    indexing,
    layers,
    measures,
    recurrent,
    reductions,
    resizing,
    strided,
    views,
    windows,
)

__all__ = [
    "arithmetic",
    "attention",
    "experts",
    "generators",
    "indexing",
    "layers",
    "measures",
    "recurrent",
    "reductions",
    "resizing",
    "strided",
    "views",
    "windows",
]
