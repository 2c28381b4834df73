"""What lets communication run beside the computation on a GPU, as far as the CPU can show it."""

from unittest import mock

import pytest
import torch
from torch import nn

from lite.strategies import DDPStrategy
from tests.support import assert_close, on_ranks


def wide_layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(520, 520) for _ in range(3)))


def train(net, inputs, backward, steps=3):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(steps):
        backward(net(inputs).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.detach().cpu() for parameter in net.parameters()]


INPUTS = torch.linspace(-1, 1, 1040).view(2, 520)


def test_a_compiled_wrapper_all_reduces_before_its_backward_ends():
    """One graph would hand over all gradients at its end. `fullgraph=True` asks for that."""

    def run(lite, fullgraph):
        events = []

        def backend(graph, _):
            def forward(*args):
                outputs = graph(*args)
                outputs[0].register_hook(lambda _: events.append("graph"))
                return outputs

            return forward

        def all_reduce(state, bucket):
            events.append("all-reduce")
            return torch.distributed.algorithms.ddp_comm_hooks.default_hooks.allreduce_hook(state, bucket)

        torch.compiler.reset()
        model = lite.setup(wide_layers())
        model._lite_handle.ddp.register_comm_hook(None, all_reduce)
        compiled = torch.compile(model, backend=backend, fullgraph=fullgraph)
        weights = train(compiled, INPUTS[lite.global_rank], lite.backward)
        return weights, events[::-1].index("graph"), events.count("graph") // 3, events.count("all-reduce")

    def both(lite):
        return run(lite, False), run(lite, True)

    cut, whole = on_ranks(both, strategy=DDPStrategy(bucket_cap_mb=1))[0]
    expected = train(wide_layers(), INPUTS, torch.Tensor.backward)
    assert_close([cut[0], whole[0]], [expected, expected], 1e-6)
    assert (cut[2], whole[2]) == (3, 1)
    assert cut[1] < whole[1], "fewer all-reduces are left when the last graph begins its backward"


def with_cuda_graphs(lite):
    compiled = torch.compile(lite.setup(wide_layers()), mode="reduce-overhead")
    return train(compiled, INPUTS[lite.global_rank].to(lite.device), lite.backward, steps=10)


@pytest.mark.gpu
@pytest.mark.timeout(1200)
def test_cuda_graphs_work_through_the_replica_check():
    from tests.test_multi_gpu import COUNT, on_gpus

    if COUNT < 2:
        pytest.skip("needs two ranks on CUDA devices")
    assert_close(on_gpus().launch(with_cuda_graphs), train(wide_layers(), INPUTS, torch.Tensor.backward, 10), 1e-4)


class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def test_fsdp_gathers_after_a_write_to_a_shard_and_waits_for_nothing_else():
    """The CPU's streams do nothing, but FSDP makes the same calls on them."""

    def run(lite):
        model = lite.setup(nn.Sequential(Clamped(4, 4), Clamped(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)))
        groups = [layer._get_fsdp_state()._fsdp_param_group for layer in model]
        for group in groups:
            group._wait_all_gather_streams_on_event = mock.Mock()
        loss = model(torch.ones(4)).sum()
        with torch.no_grad():
            model[2].bias.add_(0)
        for group in groups:
            group._wait_all_gather_streams_on_event.reset_mock()
        lite.backward(loss)
        return [mock.call("write") in group._wait_all_gather_streams_on_event.mock_calls for group in groups]

    def record_event(stream, event=None):
        return "write"

    with mock.patch.object(torch.cpu.Stream, "record_event", record_event):
        assert on_ranks(run, strategy="fsdp") == [[True, True, True, False]] * 2
