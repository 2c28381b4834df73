"""Activations and time of a language model's step with `keep_logits=False`, against the plain loss."""

import argparse
import ctypes
import math
import time

import torch

from benchmarks.memory import M_MMAP_THRESHOLD, MB, peak, restart_peak
from lite import LightningLite


def measure(keep_logits, accelerator, vocabulary, tokens, width):
    """One step's peak above the weights and their gradients, its seconds, and a fingerprint of its result."""
    from transformers import LlamaConfig, LlamaForCausalLM

    lite = LightningLite(accelerator, devices=1)
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = lite.setup(LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes)), keep_logits=keep_logits)
    ids = torch.randint(vocabulary, (2, tokens // 2)).to(lite.device)
    lite.backward(model(ids[:, :4], labels=ids[:, :4]).loss)  # loads the code, and makes the gradients
    model.zero_grad(set_to_none=False)
    idle = restart_peak(lite.device)
    start = time.perf_counter()
    loss = model(ids, labels=ids).loss
    lite.backward(loss)
    norm = model.lm_head.weight.grad[:1000].norm().item()  # this waits for a GPU
    return peak(lite.device) - idle, time.perf_counter() - start, loss.item() * norm


def compare(accelerator="cpu", vocabulary=150_000, tokens=2048, width=384):
    """Print the table."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
    memory, seconds, result = measure(False, accelerator, vocabulary, tokens, width)
    plain_memory, plain_seconds, plain_result = measure(True, accelerator, vocabulary, tokens, width)
    if not math.isclose(result, plain_result, rel_tol=1e-3):
        raise SystemExit(f"The two losses gave different results: {result} and {plain_result}.")
    print(f"A Llama of width {width} with {vocabulary:,} words, on {tokens:,} tokens that all have a label")
    print("| | `keep_logits=False` | Plain loss | Ratio |\n|---|---|---|---|")
    print(f"| Activations, MB | {memory / MB:.0f} | {plain_memory / MB:.0f} | {memory / plain_memory:.2f} |")
    print(f"| Forward and backward, s | {seconds:.2f} | {plain_seconds:.2f} | {seconds / plain_seconds:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--vocabulary", type=int, default=150_000)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--width", type=int, default=384)
    compare(**vars(parser.parse_args()))
