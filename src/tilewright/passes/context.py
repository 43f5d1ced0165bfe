"""What every pass is given beside the graph."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from tilewright.ir.graph import Sources
from tilewright.ir.scaled import Channels
from tilewright.options import FULL_PRECISION, Options, Precision
from tilewright.records import record
from tilewright.targets import Target
from tilewright.targets.fleet import Fleet, find_fleet, preferred


@record
class Remark:
    """Something that a pass did, or nearly did."""

    pass_name: str
    status: Literal["applied", "missed"]
    sources: Sources
    message: str


@dataclass
class Context:
    target: Target
    optimize: bool = True
    precision: Precision = FULL_PRECISION
    remarks: list[Remark] = field(default_factory=list)
    verify: bool = field(default_factory=lambda: os.environ.get("TILEWRIGHT_VERIFY", "0") != "0")
    """Whether to run the verifiers after each pass, and on the schedule."""
    cache: bool = False
    """Whether compiled units are shared with other models through the cache's folder."""
    skip_padding: bool = False
    """Whether outputs may hold zeros for the tokens that every attention masks."""
    products: frozenset[str] = frozenset()
    """The names of the model's nodes that multiply, noted before any pass merges them."""
    heads: frozenset[str] = frozenset()
    """The names of those that score a vocabulary, and would get fewer than 8 bits."""
    channels: Mapping[str, Channels] = field(default_factory=dict)
    """By a product's name, how large its inputs are."""
    has_state: bool = False
    fleet: Fleet = ()
    """All the targets that the model is compiled for, which share its weights where they can."""

    @classmethod
    def of(cls, options: Options, cache: bool = False) -> Self:
        """Of several targets, for the one that this machine would run."""
        fleet = find_fleet(options.targets)
        return cls(
            preferred(fleet),
            options.optimize,
            options.precision,
            cache=cache,
            skip_padding=options.skip_padding,
            fleet=fleet,
        )
