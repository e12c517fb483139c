"""An ordinary training script: a small conv net on scikit-learn's copy of the UCI digits.

Only the `convcheck.log` call knows of convcheck, and it is optional.
"""

import argparse
import os

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn

import convcheck

BATCH = 64


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--precision", choices=("fp32", "fp16", "bf16"), default="fp32")
    parser.add_argument("--forget-unscale", action="store_true", help="a common bug, for the suite to catch")
    args = parser.parse_args()

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    images, labels = (torch.tensor(part, device=device) for part in load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 8 - 1

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.GELU(), nn.Conv2d(16, 32, 3), nn.GELU(), nn.Flatten())
    model = model.append(nn.Linear(512, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    if ranks > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        model = nn.parallel.DistributedDataParallel(model)
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    dtype = torch.float16 if args.precision == "fp16" else torch.bfloat16

    for step in range(1, 1001):
        batch = torch.randint(1500, (BATCH,))[rank::ranks]  # the ranks split one global batch
        with torch.autocast(device.type, dtype, enabled=args.precision != "fp32"):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if not args.forget_unscale:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        if step % 10 == 0:
            with torch.no_grad():
                held_out = nn.functional.cross_entropy(model(images[1500:]), labels[1500:])
            convcheck.log(held_out_loss=held_out)
            print(f"step {step}: loss {loss.item():.3f}, held out {held_out:.3f}")


if __name__ == "__main__":
    main()
