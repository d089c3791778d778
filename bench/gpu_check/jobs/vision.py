"""A vision transformer from timm, on images of several sizes that workers load into pinned memory."""

import random

import timm
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from gpu_check.jobs import progress

_SIZES = (160, 192, 224, 256, 288)
_CLASSES_USED = 10  # of the model's thousand, which is soon learned


def main() -> None:
    options, rng, log = progress.arguments(), random.Random(0), progress.Progress()
    batch, depth = (2, 1) if options.tiny else (128, 12)
    model = timm.create_model("vit_base_patch16_224", dynamic_img_size=True, depth=depth).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    count = batch * options.steps
    data = TensorDataset(
        torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8), torch.randint(_CLASSES_USED, (count,))
    )
    with progress.preferring_cudnn():
        for images, labels in DataLoader(data, batch, num_workers=2, pin_memory=True):
            images = functional.interpolate(images.cuda(non_blocking=True) / 255, rng.choice(_SIZES))
            with torch.autocast("cuda", torch.bfloat16):
                loss = functional.cross_entropy(model(images), labels.cuda(non_blocking=True))
            log.add(loss)
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    log.save(options.facts)


if __name__ == "__main__":
    main()
