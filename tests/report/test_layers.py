from dataclasses import replace

import numpy as np

from convcheck.report import layers, svg


def test_the_map_shows_where_and_when(made_up):
    found = layers.layer_map(made_up({5: {"gradients": {"body.weight": 1.0, "head.weight": 1.2}}}))
    assert (found.rows, list(found.levels), found.merged) == (["body", "head"], ["Gradients", "Updates"], False)
    assert np.argwhere(found.levels["Gradients"] > 2).tolist() == [[1, 4]]
    assert (found.farthest[0].signal, found.farthest[0].departs) == ("Gradient norm of head.weight", 5)


def test_merged_cells_keep_the_farthest(made_up):
    tensors = [f"layer{x}.weight" for x in range(250)]
    frozen = dict.fromkeys(tensors, 1.0) | {"layer249.weight": 0.0}
    found = layers.layer_map(made_up({110: {"updates": frozen}}, steps=110, tensors=tensors))
    assert found.merged
    assert np.argwhere(found.levels["Updates"] > 2).tolist() == [[layers.MOST_ROWS - 1, layers.MOST_COLUMNS - 1]]


def test_a_skipped_step_is_blank_and_not_healthy(made_up):
    levels = layers.layer_map(made_up({2: {"skipped": True}}, steps=4)).levels["Updates"]
    assert svg.cells(levels[:1]) == {0: "M0,0h1v1h-1zM2,0h2v1h-2z"}


def test_no_map_without_bands(made_up):
    assert layers.layer_map(replace(made_up(), intended=frozenset({"data"}))) is None
