"""One process without `lengths` is the reference, so whatever the regrouping changes shows."""

from tests.check.scripts import TOKENS, edited

REGROUPED = edited(TOKENS, {"steps=2": "samples=8, lengths=[10 * len(row) for row in rows]"})
LOSS = 'F.cross_entropy(model(batch["inputs"]).flatten(0, 1), batch["labels"].flatten())'
CONTRASTIVE = {
    "samples=8": "samples=4",
    ', weight=lambda batch: (batch["labels"] != -100).sum()': "",
    "for batch in window:": "for batch in window:\n"
    '    both = lite.all_concat(model(batch["inputs"][:, 0]), sync_grads=True)',
    LOSS: "F.cross_entropy(both @ both.T / 500, torch.arange(len(both))), rescale=True",
}


def test_a_mean_over_tokens_agrees(check):
    code, output = check(REGROUPED)
    assert code == 0
    assert "All 3 steps agree." in output


def test_a_contrastive_loss_is_found(check):
    source = edited(REGROUPED, CONTRASTIVE)
    assert check(edited(source, {", lengths=[10 * len(row) for row in rows]": ""}))[0] == 0
    code, output = check(edited(source, {"samples=4": "samples=4, max_tokens=20"}))
    assert code == 1
    assert "contrastive loss" in output and "`lengths=`" in output
