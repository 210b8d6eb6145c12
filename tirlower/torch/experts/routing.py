"""Which row each pair has between the kernels, and the way back from rows to tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from tirlower.schedules.experts import routing, tokens
from tirlower.torch.operators import aligned, kernel_for, name_of


class Routing(NamedTuple):
    """See `routing.sort_pairs`."""

    places: Tensor
    sources: Tensor
    owners: Tensor
    spans: Tensor

    @staticmethod
    def shapes(ids: Tensor, count: int, rows: int, tiles: int) -> tuple[tuple[int, ...], ...]:
        return ids.shape, (rows,), (tiles,), (count, 2)

    @staticmethod
    def of(ids: Tensor, count: int, height: int) -> "Routing":
        rows = routing.most_rows(ids.numel(), count, height)
        shapes = Routing.shapes(ids, count, rows, rows // height)
        return Routing(*(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)).sort(ids)

    @property
    def height(self) -> int:
        return len(self.sources) // len(self.owners)

    def trimmed(self, height: int) -> "Routing":
        """The part that tiles of this height use."""
        rows = routing.most_rows(self.places.numel(), len(self.spans), height)
        return self._replace(sources=self.sources[:rows], owners=self.owners[: rows // height])

    def sort(self, ids: Tensor) -> "Routing":
        count = len(self.spans)
        scratch = self.spans.new_empty((-(-ids.numel() // routing.CHUNK), count))
        launch = kernel_for(routing.sort_pairs, count, self.height, name_of(ids.dtype))
        launch(aligned(ids).view(-1), scratch, self.places.view(-1), self.sources, self.owners, self.spans)
        return self

    def combine(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        (count, top_k), hidden = self.places.shape, rows.shape[1]
        weight_type = None if weights is None else name_of(weights.dtype)
        launch = kernel_for(tokens.combine, hidden, top_k, name_of(rows.dtype), weight_type)
        out = rows.new_empty((count, hidden))
        launch(rows, self.places, self.places if weights is None else aligned(weights), out)
        return out
