"""The smallest Accelerate loop with FGR, on random images: a check of a launch config, and a start for your own.

accelerate launch --config_file recipes/launch/fsdp2.yaml recipes/accelerate_loop.py
"""

import timm
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

from fgr_accel import DCTLowPass, GradientRectifier

set_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)
model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, num_classes=10)
images = torch.utils.data.TensorDataset(torch.rand(256, 3, 32, 32) * 2 - 1, torch.randint(10, (256,)))

criterion = GradientRectifier(model, DCTLowPass(mean=0.5, std=0.5))

model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(images, 8)
)
accelerator.register_for_checkpointing(criterion)
for batch, labels in loader:
    with accelerator.accumulate(model):
        accelerator.backward(criterion(model(batch), labels))
        optimizer.step()
        optimizer.zero_grad()
accelerator.print(f"{accelerator.num_processes} process(es), {accelerator.distributed_type.value}: {criterion.stats()}")
accelerator.end_training()
