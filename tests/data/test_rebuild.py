import pytest
from torch.utils.data import DataLoader

from lite import LightningLite, MisconfigurationException
from tests.support import on_ranks


class Counting(DataLoader):
    """Derives state from its sampler, and keeps no attribute for `size`."""

    def __init__(self, size, *args, **kwargs):
        super().__init__(range(size), *args, **kwargs)
        self.samples = len(self.sampler)


class Remembering(Counting):
    def __init__(self, size, **kwargs):
        super().__init__(size, collate_fn=tuple, **kwargs)
        self.size = size


@pytest.mark.parametrize("devices", [1, 2])
def test_arguments_that_cannot_be_recovered(devices):
    message = r"Trying to inject custom `Sampler` into the `Counting` instance.*The missing attributes are \['size'\]"
    with pytest.raises(MisconfigurationException, match=message):
        LightningLite("cpu", devices=devices).setup_dataloaders(Counting(8))


def test_arguments_are_read_from_attributes():
    loader = Remembering(8, batch_size=2)
    loader.added_later = "kept"

    def run(lite):
        wrapped = lite.setup_dataloaders(loader)
        return wrapped.samples, wrapped.added_later, list(wrapped)

    assert on_ranks(run) == [(4, "kept", [(0, 2), (4, 6)]), (4, "kept", [(1, 3), (5, 7)])]


def test_arguments_are_captured_while_the_job_runs():
    def run(lite):
        class DefinedInside(Counting):
            def __init__(self, half, **kwargs):
                super().__init__(2 * half, **kwargs)

        loaders = lite.setup_dataloaders(Counting(8, 2, True), DefinedInside(4, shuffle=True))
        return [(loader.samples, loader.sampler.shuffle, len(list(loader))) for loader in loaders]

    assert on_ranks(run) == [[(4, True, 2), (4, True, 4)]] * 2


def test_the_capture_is_undone_also_on_errors():
    before = dict(vars(DataLoader)), Counting.__init__

    def fail(lite):
        assert Counting.__init__ is not before[1]
        raise KeyError

    with pytest.raises(KeyError):
        LightningLite("cpu").launch(fail)
    assert (dict(vars(DataLoader)), Counting.__init__) == before


def test_a_constructor_that_takes_no_sampler():
    class Closed(DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset, shuffle=True)

    with pytest.raises(MisconfigurationException, match="takes no `sampler`"):
        LightningLite("cpu", devices=2).setup_dataloaders(Closed(range(4)))
