"""A whole script that takes one step on two CPU processes. It prints the time of that step and a checksum."""

import sys
import time

import torch

if sys.argv[1] == "Accelerate":
    from accelerate import Accelerator

    job = Accelerator(cpu=True)
    prepare, processes = job.prepare, job.num_processes
else:
    if sys.argv[1] == "Lite":
        from lite import LightningLite as Fabric
    else:
        from lightning_fabric import Fabric

    job = Fabric(accelerator="cpu", devices=2)
    job.launch()
    prepare, processes = job.setup, job.world_size

assert processes == 2
torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
job.backward(model(torch.ones(8)).sum())
optimizer.step()
job.print(time.time(), sum(parameter.sum().item() for parameter in model.parameters()))
if sys.argv[1] == "Accelerate":
    job.end_training()
