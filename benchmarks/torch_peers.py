"""The same workloads in PyTorch, by torch.func and by Opacus."""

import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.layers import DPLSTM
from torch import nn
from torch.nn import functional
from workloads import VOCABULARY, WORKLOADS, data


class LastState(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = DPLSTM(50, 64, batch_first=True)  # neither library takes the fused nn.LSTM

    def forward(self, x):
        return self.lstm(x)[0][:, -1]


class Block(nn.Module):
    """Attention from Linear layers, which both libraries handle at their fastest."""

    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
        self.first, self.second = nn.LayerNorm(64), nn.LayerNorm(64)

    def forward(self, x):
        q, k, v = (p(x).unflatten(-1, (4, 16)).transpose(1, 2) for p in self.projections[:3])
        mixed = (q @ k.transpose(2, 3) / 4).softmax(-1) @ v
        x = self.first(x + self.projections[3](mixed.transpose(1, 2).flatten(2)))
        return self.second(x + self.feed(x))


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


def build(name):
    if name == "lenet":
        body = [nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU()]
        body += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 120), nn.ReLU()]
        body += [nn.Linear(120, 84), nn.ReLU()]
    elif name == "mlp":
        body = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()]
    elif name == "lstm":
        body = [nn.Embedding(VOCABULARY, 50), LastState()]
    elif name == "transformer":
        body = [nn.Embedding(VOCABULARY, 64), Block(), Block(), Mean()]
    else:
        body = []
        for before, width in ((3, 32), (32, 64)):
            body += [nn.Conv2d(before, width, 3, 2, 1), nn.GroupNorm(4, width), nn.ReLU()]
            body += [nn.Conv2d(width, width, 3, 1, 1, groups=width), nn.ReLU()]
            body += [nn.Conv2d(width, width, 1), nn.ReLU()]
        body += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    head = nn.Linear({"lenet": 84, "mlp": 512}.get(name, 64), WORKLOADS[name][2])
    x, y = map(torch.from_numpy, data(name))
    x = x.permute(0, 3, 1, 2).contiguous() if x.ndim == 4 else x
    return nn.Sequential(*body, head), x if x.is_floating_point() else x.long(), y.long()


def torch_func(name, norms):
    model, x, y = build(name)
    parameters = {key: value.detach() for key, value in model.named_parameters()}

    def loss(parameters, x, y):
        logits = torch.func.functional_call(model, parameters, (x[None],))
        return functional.cross_entropy(logits, y[None])

    mapped = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))

    def call():
        gradients = list(mapped(parameters, x, y).values())
        return [gradient.flatten(1).norm(dim=1) for gradient in gradients] if norms else gradients

    return call


def opacus(name, norms):
    model, x, y = build(name)
    ghost = norms and name != "lstm"  # ghost norms refuse a layer that is called at each step
    wrapper = GradSampleModuleFastGradientClipping if ghost else GradSampleModule
    wrapped = wrapper(model, loss_reduction="sum")

    def call():
        wrapped.zero_grad(set_to_none=True)
        functional.cross_entropy(wrapped(x), y, reduction="sum").backward()
        if ghost:
            return [wrapped.get_norm_sample()]
        gradients = [parameter.grad_sample for parameter in model.parameters()]
        return [gradient.flatten(1).norm(dim=1) for gradient in gradients] if norms else gradients

    return call


def opacus_clipped(name):
    """Ghost clipping's two backward passes; for the LSTM, which it refuses, whole gradients."""
    model, x, y = build(name)
    ghost = name != "lstm"
    wrapper = GradSampleModuleFastGradientClipping if ghost else GradSampleModule
    wrapped = wrapper(model, loss_reduction="sum")

    def call():
        wrapped.zero_grad(set_to_none=True)
        losses = functional.cross_entropy(wrapped(x), y, reduction="none")
        losses.sum().backward(retain_graph=ghost)
        if not ghost:
            rows = [parameter.grad_sample.flatten(1) for parameter in model.parameters()]
            norms = torch.stack([row.norm(dim=1) for row in rows]).norm(dim=0)
            return [(1 / norms).clamp(max=1) @ row for row in rows]
        scale = wrapped.get_clipping_coef()
        model.zero_grad()
        wrapped.disable_hooks()
        (scale * losses).sum().backward()
        wrapped.enable_hooks()
        return [parameter.grad for parameter in model.parameters()]

    return call
