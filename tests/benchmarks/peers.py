"""What a skilled user would write instead: the S-ResNet and its training step in stock PyTorch, and Tune's ASHA."""

import torch
from torch import nn
from torch.nn import functional

from paceline.search.sampling import algorithms

HAS_BF16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()  # the processor
# glibc keeps freed memory, as paceline has it do for itself.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_THRESHOLD_": str(2**31 - 1)}


class Maxout(nn.Module):
    def forward(self, z):
        first, second = z.chunk(2, 1)
        return torch.relu(first - second) + second  # trains as fast as `max`, `maximum`, `amax` or `where`, or faster


def convolution(inputs, width, size):
    return nn.Sequential(
        nn.Conv2d(inputs, 2 * width, size, padding=size // 2, bias=False), nn.BatchNorm2d(2 * width), Maxout()
    )


class Block(nn.Module):
    def __init__(self, width, size, p_s, p_h):
        super().__init__()
        self.p_s = p_s
        self.body = nn.Sequential(convolution(width, width, size), nn.Dropout(1 - p_h), convolution(width, width, size))

    def forward(self, h, x):
        gate = torch.rand(len(x), 1, 1, 1, device=x.device) < self.p_s if self.training else self.p_s
        return self.body(h) + h + (gate * x).to(h.dtype)


class PeerNet(nn.Module):
    """The same layers, and so the same number of parameters, as paceline's network with these settings."""

    def __init__(
        self, input_shape=(1, 16, 16), classes=10, depth=54, width=12, filter_size=3, dense=80, p_s=0.8, p_h=0.7
    ):
        super().__init__()
        channels, rows, columns = input_shape
        blocks, self.width = (depth - 2) // 2, width
        self.stem = convolution(channels, width, filter_size)
        self.groups = nn.ModuleList(
            nn.ModuleList(Block(width, filter_size, p_s, p_h) for _ in range((blocks + 2 - group) // 3))
            for group in range(3)
        )
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(width * (rows // 4) * (columns // 4), 2 * dense, bias=False),
            nn.BatchNorm1d(2 * dense),
            Maxout(),
            nn.Dropout(1 - p_h),
            nn.Linear(dense, classes),
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        h = self.stem(x).contiguous(memory_format=torch.channels_last)
        if x.shape[1] > 1:  # a single channel broadcasts
            x = x.repeat(1, self.width, 1, 1)[:, : self.width].contiguous(memory_format=torch.channels_last)
        for number, group in enumerate(self.groups):
            if number:
                h, x = functional.max_pool2d(h, 2), functional.max_pool2d(x, 2)
            for block in group:
                h = block(h, x)
        return self.head(h)


def trainer(net, eta=0.1, momentum=0.9, lambda1=1e-5, lambda2=1e-3, bf16=False, adamw=False):
    """Returns `step(x, y) -> loss` and its optimizer. The elastic net goes straight into the gradients."""
    weights = [weight for weight in net.parameters() if weight.dim() > 1]
    others = [weight for weight in net.parameters() if weight.dim() == 1]
    groups = [{"params": weights, "weight_decay": lambda2 * (1 if adamw else 2)}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, fused=True) if adamw else torch.optim.SGD(groups, eta, momentum, foreach=True)

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            loss = functional.cross_entropy(net(x), y)
        loss.backward()
        with torch.no_grad():
            torch._foreach_add_([weight.grad for weight in weights], torch._foreach_sign(weights), alpha=lambda1)
        optimizer.step()
        return loss.detach()

    return step, optimizer


def asha(rungs, **options):
    """Tune's scheduler with exactly these rungs, or None without any."""
    from ray.tune.schedulers import ASHAScheduler

    if not rungs:
        return None
    limits = {"grace_period": min(rungs), "max_t": max(rungs) + 1, "stop_last_trials": False}
    return ASHAScheduler(reduction_factor=algorithms.FACTOR, **limits, **options)
