import torch
from torch.utils.data import DataLoader

from lite.strategies import GridStrategy
from tests.support import on_ranks


def test_ranks_that_share_a_sample_augment_it_alike_after_their_generators_drift():
    def run(lite):
        torch.manual_seed(lite.global_rank)
        noisy = DataLoader(range(8), collate_fn=lambda batch: batch[0] + torch.rand(()).item(), shuffle=True)
        seen = []
        for sample in lite.setup_dataloaders(noisy):
            seen.append(sample)
            torch.rand(1 + lite.global_rank)  # as dropout on tiles of different sizes does
        return seen

    a, b, c, d = on_ranks(run, strategy=GridStrategy(h=2), devices=4)
    assert (a, c) == (b, d) and sorted(map(int, a + c)) == list(range(8))
