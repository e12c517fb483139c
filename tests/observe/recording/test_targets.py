import pytest
import torch
from torch.nn import functional

from convcheck.observe.measure import fetch
from convcheck.observe.recording.sketches import add_batch, find_input_tensors, sketch_inputs, sketch_targets
from convcheck.observe.recording.targets import LOSSES, Targets
from convcheck.trace.events import Inputs
from convcheck.trace.sketches import same_targets

GENERATOR = torch.Generator().manual_seed(0)
SAMPLES, SCORES = torch.randn(8, 5, generator=GENERATOR), torch.randn(8, 6, 10, generator=GENERATOR).requires_grad_()
CLASSES, SOFT = torch.randint(10, (8, 6), generator=GENERATOR), torch.rand(8, 6, 10, generator=GENERATOR)
EVERY = slice(None)


@pytest.fixture
def targets():
    watched = Targets()
    watched.install()
    yield watched
    watched._library._destroy()


def sketched(targets, loss, parts=(EVERY,)):
    total = {}
    for rows in parts:
        targets.used = []
        loss(SCORES[rows], rows).backward()
        for target in targets.used:
            add_batch(total, sketch_targets(target, SAMPLES[rows]))
    return {key: Inputs(**x) for key, x in fetch(total).items()}


def differing(first, second):
    assert first.keys() == second.keys() != set()
    return [key for key in first if not same_targets(key, first[key], second[key])]


def flat(x, rows, classes=CLASSES):
    return functional.cross_entropy(x.flatten(0, 1), classes[rows].flatten())


ALIKE = [
    (flat, lambda x, rows: functional.cross_entropy(x.transpose(1, 2), CLASSES[rows], label_smoothing=0.1)),
    (flat, lambda x, rows: functional.nll_loss(x.log_softmax(2).flatten(0, 1), CLASSES[rows].flatten())),
    (
        lambda x, rows: functional.cross_entropy(x, SOFT[rows]),
        lambda x, rows: functional.kl_div(x, SOFT[rows].log(), reduction="sum", log_target=True),
    ),
    (
        lambda x, rows: functional.binary_cross_entropy(x.sigmoid(), SOFT[rows]),
        lambda x, rows: functional.binary_cross_entropy_with_logits(x.bfloat16(), SOFT[rows].bfloat16()),
    ),
    (lambda x, rows: functional.mse_loss(x, SOFT[rows]), lambda x, rows: functional.mse_loss(SOFT[rows], x)),
    (
        lambda x, rows: functional.l1_loss(x, SOFT[rows]),
        lambda x, rows: functional.l1_loss(x.flatten(), SOFT[rows].flatten()),
    ),
    (lambda x, rows: functional.huber_loss(x, SOFT[rows]), lambda x, rows: functional.smooth_l1_loss(x, SOFT[rows])),
    (lambda x, rows: functional.ctc_loss(x.transpose(0, 1), CLASSES[rows, :2], [6] * len(x), [2] * len(x)),) * 2,
]


@pytest.mark.parametrize(("one", "other"), ALIKE)
def test_one_truth_has_one_sketch_however_it_is_written_or_split(targets, one, other):
    halves = (slice(1, None, 2), slice(0, None, 2))
    assert differing(sketched(targets, one), sketched(targets, other, halves)) == []


def test_one_other_label_shows_and_so_do_labels_of_other_samples(targets):
    changed = CLASSES.clone()
    changed[3, 3] = (changed[3, 3] + 1) % 10
    right = sketched(targets, flat)
    assert "class labels" in differing(right, sketched(targets, lambda x, rows: flat(x, rows, changed)))
    for dimension in (0, 1):
        rolled = sketched(targets, lambda x, rows, at=dimension: flat(x, rows, CLASSES.roll(1, at)))
        assert differing(right, rolled) == ["class labels by sample"]


@pytest.mark.parametrize("ignored", [-100, 3])
def test_ignored_labels_are_as_good_as_absent(targets, ignored):
    kept = CLASSES != 3
    masked = CLASSES.where(kept, ignored)
    first = sketched(targets, lambda x, _: functional.cross_entropy(x.transpose(1, 2), masked, ignore_index=ignored))
    second = sketched(targets, lambda x, _: functional.cross_entropy(x[kept], CLASSES[kept]))
    assert first["class labels"].sketch == second["class labels"].sketch


def test_only_a_loss_that_is_trained_on_counts(targets):
    def loss(x, rows):
        functional.l1_loss(x, SOFT)
        return functional.mse_loss(x, x * 2)

    assert sketched(targets, loss) == {}


def test_every_loss_of_the_table_exists_and_takes_its_target_there():
    for name, loss in LOSSES.items():
        packet, form = name.split(".")
        assert getattr(getattr(torch.ops.aten, packet), form)._schema.arguments[loss.target].name.startswith("target")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_compiler_is_given_the_same_graphs(dynamic):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def graphs():
        seen = []

        def keep(graph, _):
            seen.append([str(node.target) for node in graph.graph.nodes])
            return make_boxed_func(graph)

        def losses(x):
            return sum(loss(x, EVERY) for pair in ALIKE[:-1] for loss in pair)

        torch.compiler.reset()
        torch.compile(losses, backend=aot_autograd(fw_compiler=keep), fullgraph=True, dynamic=dynamic)(
            SCORES
        ).backward()
        return seen

    unwatched, watched = graphs(), Targets()
    watched.install()
    try:
        assert graphs() == unwatched != []
    finally:
        watched._library._destroy()


def test_each_input_of_one_shape_has_a_key():
    given = ((CLASSES, CLASSES > 0), {"labels": CLASSES.int(), "weights": CLASSES.half(), "computed": SCORES * 2})
    assert list(sketch_inputs(find_input_tensors(given))) == ["int[6]", "int[6]#2", "int[6]#3", "float[6]"]
