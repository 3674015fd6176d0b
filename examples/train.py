"""A small DeepSpeed training loop to set breakpoints in. It gives the same loss on every run.

deepspeed --num_gpus 2 train.py --deepspeed zero3.json
"""

import argparse

import deepspeed
import torch

FEATURES = 16
HIDDEN = 32


def parse_args():
    parser = argparse.ArgumentParser(description="Fit a small network to a linear function.")
    parser.add_argument("--deepspeed", default="zero3.json", metavar="CONFIG", help="DeepSpeed config file")
    parser.add_argument("--steps", type=int, default=5, help="optimizer steps to take")
    parser.add_argument("--local_rank", type=int, default=0, help="set by the launcher")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    return args


def build_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(FEATURES, HIDDEN),
        torch.nn.Tanh(),
        torch.nn.Linear(HIDDEN, 1),
    )


def make_batch(generator, size, device):
    inputs = torch.randn(size, FEATURES, generator=generator)
    targets = inputs.mean(dim=1, keepdim=True)
    return inputs.to(device), targets.to(device)


def main():
    args = parse_args()
    model = build_model()
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=args.deepspeed)
    rank = engine.global_rank
    # Each rank sees its own data, so its locals differ from the others' in the debugger.
    generator = torch.Generator().manual_seed(100 + rank)

    for step in range(args.steps):
        inputs, targets = make_batch(generator, engine.train_micro_batch_size_per_gpu(), engine.device)
        loss = torch.nn.functional.mse_loss(engine(inputs), targets)  # @forward
        engine.backward(loss)  # @backward
        engine.step()  # @step
        if rank == 0:
            print(f"step {step} loss {loss.item():.6f}\n", end="")

    # One write for each line keeps the ranks' lines whole when they print at once.
    print(f"rank {rank} final loss {loss.item():.9f}\n", end="")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
