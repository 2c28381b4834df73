"""Fine-tune an instruction-tuned model from the hub on conversations, and publish it.

    python examples/finetune_lm.py --strategy fsdp
    python examples/finetune_lm.py --strategy fsdp --qlora

Kill it at any time: the same command resumes. At the end, `from_pretrained` opens the folder `model` in `--folder`.
`ddp`, `deepspeed_stage_3`, `fsdp` and meshes such as `mesh:tensor=3` or `mesh:pipeline=2` print the same losses.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from lite import LightningLite

NO_LABEL = -100


def conversations(path):
    """Lists of messages that end in the answer to learn. Without a file, they teach a way to count."""
    if path is not None:
        return [json.loads(line)["messages"] for line in Path(path).read_text(encoding="utf-8").splitlines()]
    pairs = [(f"What follows {number}?", f"Aye, captain: {number + 1} it is.") for number in range(200)]
    return [[{"role": "user", "content": ask}, {"role": "assistant", "content": answer}] for ask, answer in pairs]


def encode(tokenizer, messages):
    """A conversation's tokens, and labels for those of its last message."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    tokens = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
    labels = tokens.clone()
    labels[: len(prompt)] = NO_LABEL
    return tokens, labels


def collate(samples):
    """The padding comes last and has no labels, so a causal model needs no mask."""
    tokens, labels = zip(*samples, strict=True)
    pad = partial(pad_sequence, batch_first=True)
    return {"input_ids": pad(tokens), "labels": pad(labels, padding_value=NO_LABEL)}


def load_model(name, in_4_bits, device):
    if not in_4_bits:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=quantization, device_map=device
    )


def reply(model, tokenizer, question, most_tokens):
    """The weights may be sharded, so every rank generates, and greedy decoding makes them stop together."""
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
    tokens = model.eval().generate(**prompt, max_new_tokens=most_tokens, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def finetune(lite, args):
    with lite.rank_zero_first(local=True):  # one download per machine
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    with lite.init_module():
        model = load_model(args.model, args.qlora, lite.device)
    lite.seed_everything(0)
    if args.qlora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(target_modules="all-linear", lora_alpha=32, task_type="CAUSAL_LM"))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    model, optimizer = lite.setup(model, torch.optim.AdamW(trained, lr=args.lr or (1e-3 if args.qlora else 1e-4)))
    model.train()

    samples = [encode(tokenizer, messages) for messages in conversations(args.data)]
    if not samples:
        raise SystemExit(f"{args.data} holds no conversation.")
    loader = lite.setup_dataloaders(DataLoader(samples, args.batch_size, shuffle=True, collate_fn=collate))

    folder = Path(args.folder or f"runs/{'qlora' if args.qlora else 'full'}-{args.strategy}")
    state = {"model": model, "optimizer": optimizer, "data": loader}
    only_adapters = {"model": lambda name, _: "lora_" in name} if args.qlora else None
    saver = lite.autosave(folder / "checkpoints", state, args.every, keep=1, sharded=True, filter=only_adapters)

    losses = []
    while saver.steps < args.steps:
        for window in lite.accumulate(loader, samples=args.samples):
            loss = lite.forward_backward(window, lambda batch: model(**batch, use_cache=False).loss)
            lite.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
            saver.step()
            losses.append(loss.item())
            lite.print(f"step {saver.steps}: loss {losses[-1]:.4f}")
            if saver.steps == args.steps:
                break

    if lite.is_global_zero:
        tokenizer.save_pretrained(folder / "model")
    lite.save_pretrained(model, folder / "model")
    text = reply(model, tokenizer, args.prompt, args.tokens)
    lite.print(f"{args.prompt}\n{text}\nThe model is in {folder / 'model'}")
    return losses, text


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--qlora", action="store_true", help="train adapters on 4-bit weights; needs bitsandbytes")
    parser.add_argument("--data", help='a file with a JSON object on each line, whose "messages" have role and content')
    parser.add_argument("--folder", help="for the checkpoints and the result (default: one in runs/ for each strategy)")
    parser.add_argument("--strategy", default="fsdp")
    parser.add_argument("--devices", default="2")
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--precision")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--every", type=int, default=5, help="steps between checkpoints")
    parser.add_argument("--samples", type=int, default=4, help="per step, over all processes")
    parser.add_argument("--batch-size", type=int, default=2, help="the most that a process runs at once")
    parser.add_argument("--lr", type=float, help="default: 1e-4, or 1e-3 with --qlora")
    parser.add_argument("--prompt", default="What follows 417?")
    parser.add_argument("--tokens", type=int, default=20, help="the most to generate")
    return parser.parse_args(argv)


if __name__ == "__main__":
    args = parse()
    lite = LightningLite(args.accelerator, args.strategy, args.devices, precision=args.precision, reproducible=True)
    lite.launch(finetune, args)
