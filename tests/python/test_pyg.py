"""Tables under the real PyG give the batches that `data.x` gives."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import forebay as fb
import forebay.pyg
from graphs import Data, HeteroData

# isort: split
from torch_geometric.data import GraphStore
from torch_geometric.loader import NodeLoader
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, SamplerOutput

NODES = 12
PAPERS, AUTHORS, EDGES = torch.arange(3 * NODES * 4.0).view(3, NODES, 4)
WRITES = "author", "writes", "paper"
RING = torch.stack([(torch.arange(NODES) + 5) % NODES, torch.arange(NODES)])


class Ring(BaseSampler):
    """Edge i leads from node i + 5 to node i."""

    def sample_from_nodes(self, index, **_options):
        seeds, local, about = index.node, torch.arange(len(index.node)), (index.input_id, None)
        if index.input_type is None:
            nodes = torch.cat([seeds, RING[0, seeds]])
            return SamplerOutput(nodes, local + len(seeds), local, seeds, metadata=about)
        nodes = {"paper": seeds, "author": RING[0, seeds]}
        edges = {WRITES: local}, {WRITES: local}, {WRITES: seeds}
        return HeteroSamplerOutput(nodes, *edges, metadata=about)

    sample_from_edges = None


class NoEdges(GraphStore):
    _put_edge_index = _get_edge_index = _remove_edge_index = None

    def get_all_edge_attrs(self):
        return []


def table(tensor):
    return fb.FeatureTable(tensor.numpy(), "cpu")


def sampled(graph, group=None, **options):
    nodes = torch.arange(NODES) if group is None else (group, torch.arange(NODES))
    return NodeLoader(graph, Ring(), nodes, batch_size=4, **options)


def hetero(**features):
    graph = HeteroData()
    graph["paper"].num_nodes = graph["author"].num_nodes = NODES
    graph[WRITES].edge_index = RING
    for name, by_type in features.items():
        graph.set_value_dict(name, by_type)
    return graph


def assert_same(batches, expected):
    for batch, usual in zip(batches, expected, strict=True):
        assert type(batch) is type(usual)
        torch.testing.assert_close(batch.to_dict(), usual.to_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, 1])
def test_prefetch_fills_node_and_edge_features(workers):
    loader = sampled(Data(edge_index=RING, num_nodes=NODES), num_workers=workers)
    batches = forebay.pyg.prefetch(loader, "cpu", x=table(PAPERS), edge_attr=table(EDGES))
    assert (len(batches), batches.batch_size) == (3, 4)
    for _ in range(2):
        assert_same(batches, sampled(Data(PAPERS, RING, EDGES, num_nodes=NODES)))


def test_prefetch_fills_each_type_of_a_heterogeneous_graph():
    features = {"x": {"paper": PAPERS, "author": AUTHORS}, "weight": {WRITES: EDGES}}
    tables = {name: {k: table(v) for k, v in each.items()} for name, each in features.items()}
    batches = forebay.pyg.prefetch(sampled(hetero(), "paper"), "cpu", **tables)
    assert_same(batches, sampled(hetero(**features), "paper"))


def test_the_loaders_own_graphs_are_left_alone_and_unsampled_types_left_out():
    graph = HeteroData(paper={"n_id": torch.tensor([3])})
    tables = {"paper": table(PAPERS), "author": table(AUTHORS)}
    batches = forebay.pyg.prefetch(iter([graph, graph]), "cpu", x=tables)
    for batch in (next(iter(batches)), next(iter(batches))):
        assert batch.node_types == ["paper"]
        assert torch.equal(batch["paper"].x, PAPERS[[3]])
    assert "x" not in graph["paper"]


@pytest.mark.parametrize(
    ("loader", "given", "kind", "words"),
    [
        ([Data()], table(PAPERS), ValueError, "no n_id"),
        ([Data()], PAPERS, TypeError, "x= has a Tensor"),
        ([Data()], {"paper": table(PAPERS)}, TypeError, "one table"),
        ([hetero()], table(PAPERS), TypeError, "dict of tables"),
        ([Data(n_id=torch.tensor([12]))], table(PAPERS), IndexError, "id 12"),
        ([(1, 2)], table(PAPERS), TypeError, "gave a tuple"),
        (sampled(hetero(), "paper"), {"papers": table(PAPERS)}, ValueError, "'papers'"),
    ],
)
def test_a_mismatch_is_explained(loader, given, kind, words):
    with pytest.raises(kind, match=words):
        next(forebay.pyg.prefetch(loader, "cpu", x=given))


@pytest.mark.parametrize(("deferred", "workers"), [(False, 0), (False, 1), (True, 1)])
def test_a_store_feeds_pygs_loader(deferred, workers):
    def through(store, group=None):
        loader = sampled((store, NoEdges()), group, num_workers=workers)
        return list(forebay.pyg.prefetch(loader, "cpu") if deferred else loader)

    papers = table(PAPERS)
    for batch in through(forebay.pyg.FeatureStore(x=papers, y=AUTHORS, deferred=deferred)):
        assert torch.equal(batch.x, PAPERS[batch.n_id])
        assert torch.equal(batch.y, AUTHORS[batch.n_id])
    assert papers.stats()["batches"] == (3 if deferred or not workers else 0)
    store = forebay.pyg.FeatureStore(x={"paper": papers, "author": AUTHORS}, deferred=deferred)
    for batch in through(store, "paper"):
        assert torch.equal(batch["paper"].x, PAPERS[batch["paper"].n_id])
        assert torch.equal(batch["author"].x, AUTHORS[batch["author"].n_id])


def test_a_store_keeps_pygs_interface():
    store = forebay.pyg.FeatureStore()
    store["paper", "x", None] = table(PAPERS)
    assert store.put_tensor(AUTHORS, "author", "x", torch.arange(NODES))
    for index in (3, slice(2, 9, 3), np.array([4, 1]), torch.arange(NODES) % 2 == 0):
        assert torch.equal(store.get_tensor("paper", "x", index), PAPERS[index])
        assert store.get_tensor_size("paper", "x", index) == PAPERS[index].shape
    assert torch.equal(store["author"]["x"](), AUTHORS)
    assert type(store.get_tensor("paper", "x", np.array([1]), convert_type=True)) is np.ndarray

    with pytest.raises(ValueError, match="read-only"):
        store.update_tensor(EDGES[:2], "paper", "x", torch.tensor([4, 5]))
    assert store.get_tensor_size("paper", "x") == (NODES, 4)
    assert store.remove_tensor("paper", "x", None)
    assert [attr.group_name for attr in store.get_all_tensor_attrs()] == ["author"]
    with pytest.raises(KeyError, match="no 'x' for group 'paper'"):
        store.get_tensor("paper", "x", 0)


def test_graphsage_has_the_same_losses_as_with_features_in_the_graph():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_graphsage.py"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # torch's threads spin against each other on a busy machine
    try:
        losses, usual = example["main"]()
    finally:
        torch.set_num_threads(threads)
    assert losses == usual
    assert losses[-1] < losses[0] / 2
