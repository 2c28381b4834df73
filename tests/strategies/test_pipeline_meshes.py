"""Unchanged models in a pipeline, alone and with the other axes, with uneven data, against one process."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.conformance.mesh_loops import prepare, train, train_plainly
from tests.conformance.mesh_models import Encoder, llama, logits_of, qwen, tokens
from tests.support import Cases, assert_close, on_ranks


class TiedInItsForward(nn.Module):
    """The last stage uses a weight that only the first holds."""

    def __init__(self):
        super().__init__()
        self.body = llama(intermediate_size=72).model  # with a larger MLP, the tensor axis leaves the embedding whole

    def forward(self, tokens):
        return self.body(tokens).last_hidden_state @ self.body.embed_tokens.weight.T


MODELS = {"llama": llama, "qwen": qwen, "encoder": Encoder, "tied_in_its_forward": TiedInItsForward}
MESHES = {
    "mesh:pipeline=2": 2,
    "mesh:replicate=2,pipeline=2": 4,
    "mesh:shard=2,pipeline=2": 4,
    "mesh:tensor=2,pipeline=2": 4,
    "mesh:shard=2,tensor=2,pipeline=2": 8,
}


def trained(build, lite):
    model, optimizer = prepare(lite, build)
    weights, norms = train(lite, model, optimizer, in_one_call=True)
    with torch.no_grad():
        logits = logits_of(model, tokens())
    if build is qwen:
        with lite.whole_weights(model):
            assert_close(dict(model.state_dict()), weights)
    return weights, norms, logits


cases = Cases({name: functools.partial(trained, build) for name, build in MODELS.items()})


@functools.cache
def reference(name):
    weights, norms = train_plainly(MODELS[name])
    model = MODELS[name]()
    model.load_state_dict(weights)
    return weights, norms, logits_of(model, tokens())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mesh", MESHES)
def test_a_mesh_with_a_pipeline_trains_as_one_process_does(mesh, name):
    for result in cases.results(name, mesh, MESHES[mesh]):
        assert_close(result, reference(name), 1e-5)


@pytest.mark.parametrize("stage", [0, 1])
def test_each_share_of_the_data_draws_its_own_masks_on_each_stage(stage):
    def run(lite):
        lite.seed_everything(0)
        net = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5)) for _ in range(2)))
        masks = []
        net[stage][1].register_forward_hook(lambda layer, args, output: masks.append(output.eq(0).tolist()))
        model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters()))
        loader = lite.setup_dataloaders(DataLoader(torch.ones(24, 64), batch_size=2, shuffle=True))
        for window in lite.accumulate(loader, 3):
            lite.forward_backward(window, lambda x: model(x).mean())
            optimizer.step()
        return masks, torch.rand(()).item()

    results = on_ranks(run, strategy="mesh:replicate=2,pipeline=2", devices=4)
    assert len({tuple(row) for masks, _ in results for mask in masks for row in mask}) == 24
    assert len({afterwards for _, afterwards in results}) == 1
