"""Finds the nodes that can work on packed rows.

A node can if it treats each token alone, and each of its users either works on packed rows too, or
is known to read only some of them. Users come first, as in the slice pass.
"""

from collections import defaultdict
from typing import NamedTuple

from tilewright.ir import ops
from tilewright.ir.composites import Attention
from tilewright.ir.graph import Node
from tilewright.ir.ragged import Side, Tokens
from tilewright.ir.scaled import BlockMatMul, CodedMatMul
from tilewright.passes.padding.masks import Batch, Masks, holds_items
from tilewright.passes.padding.readers import Reading, reading
from tilewright.passes.padding.tokens import in_operands, in_result, made_from


class Obstacle(NamedTuple):
    """A node that may read any token, or an output that holds them all."""

    node: Node
    is_output: bool = False


class Region:
    def __init__(self, masks: Masks, batch: Batch, zeroes_outputs: bool) -> None:
        """With `zeroes_outputs`, an output needs none of the tokens that are masked."""
        self.masks, self.batch, self._zeroes_outputs = masks, batch, zeroes_outputs
        self.attentions = masks.attentions(batch)
        """Those whose keys can be packed."""
        self.packed: dict[Node, Tokens] = {}
        self.readings: list[Reading] = []
        self._obstacles: dict[Node, Obstacle] = {}
        self._wanted: defaultdict[Node, dict[tuple[Node, int], Tokens]] = defaultdict(dict)
        """For a node, each use that takes packed rows."""
        self._carried = self._follow_attentions()
        for node in reversed(masks.nodes):
            operands = self._try_packing(node)
            if node in self.attentions:
                keys = Tokens.in_heads(node.operands[1].shape, batch.items)
                operands |= {1: keys, 2: keys}
            for slot, tokens in operands.items():
                self._wanted[node.operands[slot]][node, slot] = tokens

    def obstacle(self) -> Obstacle | None:
        """What makes a self-attention compute all of its queries, if anything does.

        The last is asked, as it is itself what stops the earlier ones.
        """
        return next(filter(None, map(self._obstacles.get, reversed(self.attentions))), None)

    @property
    def saves_work(self) -> bool:
        return any(isinstance(x.op, ops.MatMul | BlockMatMul | CodedMatMul) for x in self.packed)

    def _queries(self, node: Node) -> Tokens | None:
        """Those of an attention, if they may be this batch's tokens."""
        op, (items, length) = node.op, self.batch
        if not isinstance(op, Attention) or op.reweigh or Side.QUERIES in (op.packed or ()):
            return None
        fits = node.shape[-2] == length and holds_items(node, node.shape, items)
        return Tokens.in_heads(node.shape, items) if fits else None

    def _follow_attentions(self) -> dict[Node, Tokens]:
        """Where the tokens lie in what follows from self-attentions. A reader is judged by that.

        Equal lengths are not enough, as an output of other tokens must not get this mask's zeros.
        """
        carried: dict[Node, Tokens] = {}
        for node in self.masks.nodes:
            given = ((i, carried[x]) for i, x in enumerate(node.operands) if x in carried)
            found = filter(None, (in_result(node, *x) for x in given))
            if queries := self._queries(node):
                if carried.get(node.operands[0]) == queries or self._attends_to_itself(node):
                    carried[node] = queries
            elif tokens := next(found, None):
                carried[node] = tokens
        return carried

    def _attends_to_itself(self, node: Node) -> bool:
        if node not in self.attentions:
            return False
        q, k = (made_from(x, Tokens.in_heads(x.shape, self.batch.items)) for x in node.operands[:2])
        return any(self.masks.inputs_of(x) for x in q & k)

    def _try_packing(self, node: Node) -> dict[int, Tokens]:
        """Gives the operands that must then be packed too."""
        wanted = self._wanted.get(node, {})
        tokens = self._carried.get(node) or next(iter(wanted.values()), None)
        if tokens is None:
            return {}
        found = self._readings(node, tokens, wanted)
        if isinstance(found, Obstacle):
            self._obstacles[node] = found
            return {}
        if isinstance(node.op, Attention):
            operands = {0: tokens} if tokens == self._queries(node) else None
        else:
            operands = in_operands(node, tokens)
        if operands is None:
            return {}
        self.packed[node] = tokens
        self.readings += found
        return operands

    def _readings(
        self, node: Node, tokens: Tokens, wanted: dict[tuple[Node, int], Tokens]
    ) -> list[Reading] | Obstacle:
        """What precedes all attentions may feed a mask, so it is packed only if all users are."""
        masks, found = self.masks, []
        is_late = node in masks.late
        if masks.graph.is_output(node) and not (self._zeroes_outputs and node in self._carried):
            return Obstacle(node, is_output=True)
        for user in filter(masks.alive.__contains__, node.users):
            for slot, operand in enumerate(user.operands):
                if operand is not node or wanted.get((user, slot)) == tokens:
                    continue
                if not (read := is_late and reading(masks, user, slot, tokens)):
                    passes_on = user in self._obstacles and in_result(user, slot, tokens)
                    return self._obstacles[user] if passes_on else Obstacle(user)
                found.append(read)
        return found
