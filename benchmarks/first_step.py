"""A whole script that takes one step on two CPU processes. It prints the time of that step and a checksum."""

import sys
import time

import torch

torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if sys.argv[1] == "Accelerate":
    from accelerate import Accelerator

    job = Accelerator(cpu=True)
    assert job.num_processes == 2
    model, optimizer = job.prepare(model, optimizer)
else:
    if sys.argv[1] == "Lite":
        from lite import LightningLite as Fabric
    else:
        from lightning_fabric import Fabric

    job = Fabric(accelerator="cpu", devices=2)
    job.launch()
    model, optimizer = job.setup(model, optimizer)
job.backward(model(torch.ones(8)).sum())
optimizer.step()
job.print(time.time(), sum(parameter.sum().item() for parameter in model.parameters()))
