from dataclasses import replace

from convcheck.report.drawing import svg
from convcheck.report.layer_map import MAX_COLUMNS, MAX_ROWS, build_layer_map


def out_of_band(found):
    return [
        (row.name, family, row.describe(cell, column))
        for row in found.rows
        for family, cells in row.cells.items()
        for cell, column in zip(cells, found.columns, strict=True)
        if cell and cell.level > 2
    ]


def test_a_cell_has_its_tensor_its_step_and_its_value(made_up):
    tensors = dict.fromkeys(["body.weight", "head.weight", "head.bias"], 1.0)
    found = build_layer_map(made_up({5: {"gradients": tensors | {"head.bias": 1.2}}}, tensors=tensors))
    assert ([x.name for x in found.rows], found.families) == (["body", "head"], ["Gradients", "Updates"])
    assert out_of_band(found) == [("head", "Gradients", "bias: 1.2 (1), 3.0x")]
    assert found.rows[1].cells["Gradients"][4][:2] == ("head.bias", 5)
    assert not found.is_merged


def test_merged_cells_keep_the_farthest_and_name_it_in_full(made_up):
    tensors = [f"layer{x}.weight" for x in range(250)]
    frozen = dict.fromkeys(tensors, 1.0) | {"layer248.weight": 0.0}
    found = build_layer_map(made_up({109: {"updates": frozen}}, steps=110, tensors=tensors))
    assert found.is_merged and (len(found.rows), len(found.columns)) == (MAX_ROWS, MAX_COLUMNS)
    assert out_of_band(found) == [("layer247 to layer249", "Updates", "layer248.weight at step 109: 0 (1), 77x")]


def test_a_skipped_step_is_blank_and_not_healthy(made_up):
    found = build_layer_map(made_up({2: {"skipped": True}}, steps=4))
    assert svg.outline_cells(found.rows[0].cells["Updates"], found.columns) == {0: "M0,0H1v1H0zM2,0H4v1H2z"}


def test_no_map_without_bands(made_up):
    assert build_layer_map(replace(made_up(), intended=frozenset({"data"}))) is None
