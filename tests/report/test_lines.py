import math

from made_up import evidence, healthy
from made_up_shadows import deviation, lost_change, place

from convcheck.report.lines import MOST_LINES, lines_that_lose_most
from convcheck.trace.shadow_events import Place


def rows(*probes):
    return [(x.source, x.loss) for x in lines_that_lose_most(evidence(healthy().with_probes(*probes)))]


def test_each_line_stands_once_with_its_worst_and_what_matmuls_explain_comes_last():
    explained = deviation(0.9, explained=0.5, rounded=place(1))
    overflow = deviation(math.inf, rounded=place(2))
    assert rows(explained, deviation(0.01), deviation(0.2), lost_change(0.3), overflow) == [
        ("train.py:2", "not finite"),
        ("train.py:30", "30%"),
        ("train.py:12", "20%"),
        ("train.py:1", "90%"),
    ]


def test_the_table_is_short_and_so_are_a_librarys_paths():
    assert len(rows(*(deviation(0.1, rounded=place(line)) for line in range(50)))) == MOST_LINES
    library = Place(operator="aten.sin", phase="forward", source="/env/site-packages/timm/rope.py:3")
    assert rows(deviation(0.1, rounded=library)) == [("timm/rope.py:3", "10%")]
