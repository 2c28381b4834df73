"""`lite check` sees the weights that a model's labels give its loss."""

import pytest

from tests.support import run_python, write_script

SCRIPT = """
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from lite import LightningLite

lite = LightningLite()
lite.launch()
torch.manual_seed(0)
config = LlamaConfig(vocab_size=50, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
model = LlamaForCausalLM(config)
rows = [
    {"input_ids": tokens, "labels": tokens.where(torch.arange(20) < 2 + number * 7 % 18, -100)}
    for number, tokens in enumerate(torch.randint(50, (16, 20)))
]
model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), 0.5), keep_logits=False)
for window in lite.accumulate(lite.setup_dataloaders(DataLoader(rows, 1)), samples=4):
    lite.forward_backward(window, lambda batch: model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
def test_a_loss_from_labels_agrees(check):
    code, output = check(SCRIPT)
    assert code == 0, output
    assert "steps agree." in output


@pytest.mark.slow
def test_publishing_leaves_the_users_folder_alone(tmp_path):
    """In a fresh interpreter, where transformers is imported after the check has redirected the file functions."""
    publish = f"""
folder = {str(tmp_path / "tuned")!r}
lite.save_pretrained(model, folder)
assert LlamaForCausalLM.from_pretrained(folder).lm_head.weight.shape == (50, 8)
"""
    files = dict.fromkeys(("config.json", "model.safetensors"), b"the user's")
    (tmp_path / "tuned").mkdir()
    for name, content in files.items():
        (tmp_path / "tuned" / name).write_bytes(content)
    run_python("-m", "lite", "check", "--steps", 10, write_script(tmp_path, SCRIPT + publish), cwd=tmp_path)
    assert {file.name: file.read_bytes() for file in (tmp_path / "tuned").iterdir()} == files
