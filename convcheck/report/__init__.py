"""Presents results to people and to CI servers.

Each output has one file: `terminal`, `junit`, `results_json`, `markdown`, `html` and `history`. They take their
sentences from `text`, so a verdict reads the same everywhere. `charts` and `layer_map` decide what is plotted, from the
traces that `stored` reads back, and `drawing/` draws it. Start with `writing.write_reports`, and then read `text`.
"""
