"""Trains GraphSAGE on sampled neighbourhoods, with the nodes' features in a `FeatureTable`."""

from collections.abc import Iterable
from typing import Any

import torch

import forebay as fb
import forebay.pyg  # before PyG, whose own import fails under a torch that has no jit.script

# isort: split
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import BaseSampler, SamplerOutput

NODES, DEGREE, CLASSES, WIDTH = 4000, 12, 8, 64
FAN_OUT = (5, 5)


def make_graph() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each node's features, label and neighbours. It takes the neighbours to tell the label."""
    torch.manual_seed(0)
    labels = torch.arange(NODES) % CLASSES
    features = torch.randn(CLASSES, WIDTH)[labels] * 0.15 + torch.randn(NODES, WIDTH)
    popular = (torch.rand(NODES, DEGREE) ** 3 * (NODES // CLASSES)).long()
    return features, labels, popular * CLASSES + labels[:, None]


class Sampler(BaseSampler):  # type: ignore[misc]
    """With pyg-lib or torch-sparse installed, use PyG's `NeighborLoader` instead."""

    def __init__(self, neighbours: torch.Tensor) -> None:
        self.neighbours = neighbours
        self.generator = torch.Generator().manual_seed(0)  # its own, since it runs on a thread

    def sample_from_nodes(self, index: Any, **_options: Any) -> Any:
        nodes = frontier = index.node
        sources, targets = [], []
        for count in FAN_OUT:
            picks = torch.randint(DEGREE, (len(frontier), count), generator=self.generator)
            sources.append(self.neighbours[frontier].gather(1, picks).flatten())
            targets.append(frontier.repeat_interleave(count))
            reached = torch.unique(sources[-1])
            frontier = reached[~torch.isin(reached, nodes)]
            nodes = torch.cat([nodes, frontier])
        place = torch.empty(NODES, dtype=torch.long)
        place[nodes] = torch.arange(len(nodes))
        row, col = place[torch.cat(sources)], place[torch.cat(targets)]
        return SamplerOutput(nodes, row, col, None, metadata=(index.input_id, None))

    def sample_from_edges(self, *_arguments: Any) -> Any:
        raise NotImplementedError("PyG asks for this only in link prediction")


def make_loader(neighbours: torch.Tensor, **attributes: torch.Tensor) -> Any:
    edges = torch.stack([neighbours.flatten(), torch.arange(NODES).repeat_interleave(DEGREE)])
    graph = Data(edge_index=edges, num_nodes=NODES, **attributes)
    order = torch.Generator().manual_seed(0)
    return NodeLoader(graph, Sampler(neighbours), batch_size=200, shuffle=True, generator=order)


def train(batches: Iterable[Any], device: str) -> list[float]:
    torch.manual_seed(0)
    model = GraphSAGE(WIDTH, 32, len(FAN_OUT), CLASSES).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for batch in batches:
        seeds = slice(batch.batch_size)  # they come first among the sampled nodes
        scores = model(batch.x, batch.edge_index)
        loss = torch.nn.functional.cross_entropy(scores[seeds], batch.y[seeds])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.detach())
    return [float(loss) for loss in losses]


def main() -> tuple[list[float], list[float]]:
    features, labels, neighbours = make_graph()

    # The graph has no x, so the loader samples only its structure.
    loader = make_loader(neighbours, y=labels)
    hottest = neighbours.flatten().bincount(minlength=NODES).argsort(descending=True)
    with (
        fb.FeatureTable(features, device_cache=features.nbytes // 5, hot=hottest) as table,
        forebay.pyg.prefetch(loader, x=table) as batches,
    ):
        device = batches.device
        losses = train(batches, device)
    stats = table.stats()
    print(f"{stats['rows']} rows gathered for {device}, {stats['hits']} of them from the cache")
    print(f"with the table: loss {losses[0]:.4f} at first, {losses[-1]:.4f} at last")

    loader = make_loader(neighbours, x=features, y=labels)
    usual = train((batch.to(device) for batch in loader), device)
    print(f"with data.x:    loss {usual[0]:.4f} at first, {usual[-1]:.4f} at last")
    return losses, usual


if __name__ == "__main__":
    main()
