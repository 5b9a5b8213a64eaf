import math

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from cp_base import Intervals, LabelSets
from cp_dev.graphs import communities, dense_adjacency, with_hubs
from cp_graph import coverage_by_degree, degree_groups, plot


@pytest.fixture(autouse=True)
def _closed():
    yield
    plt.close("all")


@pytest.mark.parametrize("in_order", [False, True])
def test_groups_are_powers_of_two_of_distinct_other_sources(in_order, device):
    edges = torch.cat([with_hubs(150, 400)[:, 300:], torch.arange(0, 152, 3).expand(2, -1)], 1)
    edges = edges.unique(dim=1) if in_order else edges.repeat(1, 2)
    degrees = dense_adjacency(edges, 152).fill_diagonal_(0).sum(1).tolist()
    expected = [2 ** math.floor(math.log2(degree)) if degree else 0 for degree in degrees]
    assert degree_groups(edges.to(device), 152).tolist() == expected


def test_a_planted_defect_among_low_degrees_is_found_and_drawn():
    edges = with_hubs(300, 600)
    nodes = torch.arange(300) % 2 == 0
    degrees = dense_adjacency(edges, 300).fill_diagonal_(0).sum(1)
    sets, y = LabelSets((degrees[nodes] > 1)[:, None]), torch.where(nodes, 0, -1)
    found = coverage_by_degree(sets, y, Data(edge_index=edges), nodes=nodes)
    assert list(found.items())[:4] == [("0", 0), ("1", 0), ("2-3", 1), ("4-7", 1)]
    ax = plot.coverage_by_degree(sets, y, edges, nodes=nodes, alpha=0.2)
    assert [list(line.get_ydata()) for line in ax.lines] == [list(found.values()), [0.8, 0.8]]
    assert ax.get_xticklabels()[1].get_text() == f"1\n({int((degrees[nodes] == 1).sum())})"
    with pytest.raises(ValueError, match="150 regions for 300 nodes"):
        coverage_by_degree(sets, y, edges)


def test_each_node_is_drawn_at_its_place_in_its_size():
    sets = LabelSets(torch.tensor([[True, True], [True, False]]))
    places = [[0, 0], [1, 0], [2, 5]]
    ax = plot.set_sizes(sets, [[0], [1]], nodes=[2, 0], positions=places)
    lines, grey, dots = ax.collections
    assert lines.get_segments()[0].tolist() == places[:2]
    assert grey.get_offsets().tolist() == [[1, 0]]
    assert (dots.get_offsets().tolist(), dots.get_array().tolist()) == ([[0, 0], [2, 5]], [1, 2])
    with pytest.raises(ValueError, match=r"shape \(3, 2\)"):
        plot.set_sizes(sets, [[0], [1]], nodes=[2, 0], positions=torch.eye(3))


@pytest.mark.parametrize("nodes", [None, torch.ones(200, dtype=torch.bool), range(200)])
def test_the_layout_keeps_neighbours_close(nodes):
    _, _, edges = communities(196, homophily=0.97)
    graph = Data(edge_index=edges, num_nodes=200) if nodes is None else edges
    widths = torch.ones(200).index_fill(0, torch.tensor(0), math.inf)
    lines, _, dots = plot.set_sizes(Intervals(-widths, widths), graph, nodes=nodes).collections
    lengths = np.linalg.norm(np.diff(lines.get_segments(), axis=1), axis=2)
    assert len(dots.get_offsets()) == 200
    assert (dots.get_array() == 2).all()
    # Two random points of the unit disc are 0.9 apart.
    assert lengths.mean() < 0.6


def test_a_graph_without_edges_is_drawn():
    ax = plot.set_sizes(LabelSets(torch.eye(3, dtype=torch.bool)), [[], []])
    assert np.isfinite(ax.collections[2].get_offsets()).all()
