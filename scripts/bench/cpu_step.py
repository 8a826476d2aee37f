"""Times PyTorch's CPU step of the net in examples/train.lua, in the faster of its two layouts.

cpu_step.lua does the same in dnnlua. Both use all cores, unless OMP_NUM_THREADS is set.
"""

import statistics
import time

import torch
from torch import nn

BATCH, GROUPS, GROUP_STEPS = 128, 7, 20
LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
    )


def milliseconds(layout: torch.memory_format) -> float:
    net = nn.Sequential(
        block(1, 32), block(32, 64), block(64, 64), nn.Flatten(), nn.Linear(64 * 3 * 3, 10)
    ).to(memory_format=layout)
    x = torch.randn(BATCH, 1, 28, 28).to(memory_format=layout)
    labels = torch.randint(10, (BATCH,))
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3, fused=True)

    def time_group() -> float:
        start = time.perf_counter()
        for _ in range(GROUP_STEPS):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x), labels).backward()
            optimizer.step()
        return (time.perf_counter() - start) / GROUP_STEPS * 1e3

    time_group()  # warms up
    return statistics.median(time_group() for _ in range(GROUPS))


def main() -> None:
    times = {name: milliseconds(layout) for name, layout in LAYOUTS.items()}
    each = ", ".join(f"{name} {ms:.2f}" for name, ms in times.items())
    threads = torch.get_num_threads()
    print(f"PyTorch {torch.__version__}: {min(times.values()):.2f} ms ({threads} threads; {each})")


if __name__ == "__main__":
    main()
