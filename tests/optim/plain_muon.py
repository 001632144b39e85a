"""Muon as its paper states it, in one process, on transformers' models."""

import torch

QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def spectral(rows, columns):
    return max(rows, columns) ** 0.5


def orthogonalized(matrix, coefficients):
    """On the singular values, in fp64."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for a, b, c in coefficients:
        values = a * values + b * values**3 + c * values**5
    return (left * values @ right).float()


def matrices(name, tensor):
    """Views of those that transformers fuses, stacks or transposes."""
    if name.endswith("gate_up_proj"):
        return [half for expert in tensor for half in expert.chunk(2)]
    if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
        return tensor.T.chunk(3 if "c_attn" in name else 1)
    return list(tensor) if tensor.dim() == 3 else [tensor]


class PlainMuon:
    """With the settings of the harness's command line, and Megatron's defaults."""

    def __init__(
        self, model, nesterov=False, coefficients=QUINTIC, scale=spectral, cut=matrices, skip=()
    ):
        self.nesterov, self.coefficients, self.scale, self.cut = nesterov, coefficients, scale, cut
        self.params = {
            name: param
            for name, param in model.named_parameters()
            if param.dim() > 1 and (".layers." in name or ".h." in name) and not name.endswith(skip)
        }
        self.momenta = {name: torch.zeros_like(param) for name, param in self.params.items()}
        groups = [
            {"params": [param], "weight_decay": 0.1 * (param.dim() > 1)}
            for name, param in model.named_parameters()
            if name not in self.params
        ]
        self.adam, self.zero_grad = torch.optim.AdamW(groups, lr=0.01, eps=1e-3), model.zero_grad

    @torch.no_grad()
    def step(self):
        self.adam.step()
        for name, param in self.params.items():
            momentum = self.momenta[name] = 0.9 * self.momenta[name] + 0.1 * param.grad
            direction = 0.9 * momentum + 0.1 * param.grad if self.nesterov else momentum
            param *= 1 - 0.01 * 0.1
            for weight, own in zip(self.cut(name, param), self.cut(name, direction), strict=True):
                weight -= 0.01 * self.scale(*own.shape) * orthogonalized(own, self.coefficients)
