import pytest

SHUFFLED = "data.DataLoader(samples, 16, shuffle=True)"
PERMUTED = "[samples[i] for i in torch.randperm(64).chunk(4)]"
AUGMENTED = "samples = Augmented(points, labels)"
RESEED = "torch.manual_seed(1)"
IN_LOOP, IN_BATCHES = "the training loop", "batches.py:1"


def form(name, source, fast=False, **lines):
    return pytest.param(lines, source, id=name, marks=[] if fast else [pytest.mark.slow])


@pytest.mark.parametrize(
    ("lines", "source"),
    [
        form("no set_epoch", IN_LOOP, epoch="pass", fast=True),
        form(
            "no set_epoch, on two ranks with workers",
            IN_LOOP,
            epoch="pass",
            ranks=2,
            loader="data.DataLoader(samples, 16, sampler=sampler, num_workers=1)",
        ),
        form("reseeded loader", IN_LOOP, epoch=RESEED, loader=SHUFFLED),
        form(
            "a new loader and generator for each epoch, augmented",
            IN_BATCHES,
            setup=AUGMENTED,
            batches="list(data.DataLoader(samples, 16, True, generator=torch.Generator().manual_seed(0)))",
        ),
        form("weighted sampler", IN_LOOP, epoch=RESEED, setup="sampler = data.WeightedRandomSampler([1.0] * 64, 64)"),
        form("reseeded randperm", IN_BATCHES, epoch=RESEED, batches=PERMUTED),
        form(
            "augmented, so that only the labels repeat",
            IN_BATCHES,
            epoch=f"torch.manual_seed(epoch); points.normal_(); {RESEED}",
            batches=PERMUTED,
        ),
    ],
)
def test_the_same_order_in_the_second_epoch_is_reported_with_its_line(flawed, lines, source):
    source = flawed.line_of("for x, y in") if source == IN_LOOP else source
    assert flawed.lints(**lines) == [("repeated-epochs", 5, source)]


@pytest.mark.parametrize(
    ("lines", "_"),
    [
        form("shuffled loader, with validation", None, loader=SHUFFLED, after_epoch="validate(held_out)"),
        form("full batch", None, epoch="pass", loader="data.DataLoader(samples, 64, sampler=sampler)"),
        form(
            "only validation shuffles",
            None,
            loader="data.DataLoader(samples, 16)",
            epoch="validate(held_out)",
            fast=True,
        ),
        form(
            "new data in the same order",
            None,
            epoch=f"torch.manual_seed(epoch); points.normal_(); labels.random_(4); {RESEED}",
            batches=PERMUTED,
        ),
    ],
)
def test_a_harmless_repetition_is_not_reported(flawed, lines, _):
    assert flawed.lints(**lines) == []
