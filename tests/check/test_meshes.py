"""`lite check` on the context and expert axes, with a model of transformers."""

from tests.check.scripts import TOKENS, edited
from tests.conformance.mesh_models import slow

MIXTRAL = {
    "from lite import": "from tests.conformance.expert_models import mixtral\nfrom lite import",
    "nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))": "mixtral(output_router_logits=False)",
    "net[1].weight = net[0].weight": "",
    'model(batch["inputs"])': 'model(batch["inputs"]).logits',
    '"ddp_fork", devices=1': 'MeshStrategy(context=2, expert=2, start_method="fork"), devices=4',
    "import torch.nn.functional as F": "import torch.nn.functional as F\nfrom lite.strategies import MeshStrategy",
}


@slow
def test_a_correct_script_agrees(check):
    code, output = check(edited(TOKENS, MIXTRAL), "--devices", 4)
    assert code == 0
    assert "All 3 steps agree." in output


@slow
def test_tokens_that_are_weighted_unevenly_are_found(check):
    unweighted = {', weight=lambda batch: (batch["labels"] != -100).sum()': ""}
    code, output = check(edited(TOKENS, MIXTRAL, unweighted), "--devices", 4)
    assert code == 1
    assert "mean over" in output
