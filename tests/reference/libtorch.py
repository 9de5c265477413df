"""Runs of one PyTorch process, which the tests in tests/torch repeat on several ranks."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.reference.noise import noise


class TiedNet(nn.Module):
    """The head is the embedding, and the first block is also the last."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, step):
        tokens = (torch.arange(5) * 2 + step) % 7
        x = self.embedding(tokens)
        for block in self.blocks[0], self.blocks[1], self.blocks[0]:
            x = x + checkpoint(block, x, use_reentrant=False).tanh()
        return nn.functional.cross_entropy(x @ self.embedding.weight.T, (tokens + 3) % 7)


def filled(net):
    for stream, tensor in enumerate(net.double().parameters()):
        tensor.data = noise(stream, tensor.numel(), torch.float64).view(tensor.shape)
    return net


def run(net, loss_of, optimizer, scheduler=None):
    """The loss and the norm of each of six steps, and then the parameters and the buffers."""
    numbers = []
    for step in range(6):
        optimizer.zero_grad()
        loss = loss_of(step)
        loss.backward()
        numbers += [loss.item(), nn.utils.clip_grad_norm_(net.parameters(), 1.0).item()]
        optimizer.step(loss.detach)
        if scheduler:
            scheduler.step()
    return numbers + [x for t in [*net.parameters(), *net.buffers()] for x in t.flatten().tolist()]


def rmsprop(net):
    groups = [
        {"params": net.embedding.parameters()},
        {"params": net.blocks.parameters(), "lr": 0.002},
    ]
    return torch.optim.RMSprop(groups, lr=0.01, momentum=0.5, centered=True)


OPTIMIZERS = {
    "sgd": lambda net: torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5),
    "dampened": lambda net: torch.optim.SGD(net.parameters(), 0.1, momentum=0.5, dampening=0.25),
    "amsgrad": lambda net: torch.optim.AdamW(net.parameters(), 0.05, (0.9, 0.5), amsgrad=True),
    "adagrad": lambda net: torch.optim.Adagrad(net.parameters(), lr=0.1, lr_decay=0.1),
    "lbfgs": lambda net: torch.optim.LBFGS(net.parameters(), lr=0.1, max_iter=1),
    "rmsprop": rmsprop,
}


def batch_norm_run():
    net = filled(
        nn.Sequential(
            nn.Conv1d(2, 3, 2, bias=False),
            nn.BatchNorm1d(3),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(6, 4, bias=False),
            nn.BatchNorm1d(4, momentum=None, affine=False),
        )
    )

    def loss_of(step):
        inputs = noise(100 + step, 5 * 2 * 3, torch.float64).view(5, 2, 3)
        return nn.functional.cross_entropy(net(inputs), torch.arange(5) % 4)

    return run(net, loss_of, OPTIMIZERS["sgd"](net))


def libtorch_rows():
    for name, make in OPTIMIZERS.items():
        net = filled(TiedNet())
        optimizer = make(net)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5) if name != "sgd" else None
        yield name, run(net, net, optimizer, scheduler), 8
    yield "batch_norm", batch_norm_run(), 8
