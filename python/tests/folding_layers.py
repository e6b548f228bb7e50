"""Stand-ins for the triangle updates of the folding packages: their class names, weights and keywords."""

import torch
import torch.nn.functional as F
from torch import nn


class Linear(nn.Linear):
    pass


class LayerNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.eps = 1e-5
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


def contract(operands, mask, outgoing):
    a, b = (operands if mask is None else operands * mask[..., None]).movedim(-1, -3).chunk(2, -3)
    return (a @ b.mT if outgoing else a.mT @ b).movedim(-3, -1)


class Boltz(nn.Module):
    def __init__(self, outgoing):
        super().__init__()
        self.contract = lambda *arguments: contract(*arguments, outgoing)  # Only its name tells others the direction.
        self.norm_in, self.norm_out = nn.LayerNorm(8), nn.LayerNorm(8)
        self.p_in, self.g_in, self.p_out, self.g_out = (nn.Linear(8, rows, bias=False) for rows in (16, 16, 8, 8))

    def forward(self, x, mask, use_kernels=False):
        x = self.norm_in(x)
        return self.g_out(x).sigmoid() * self.p_out(
            self.norm_out(self.contract(self.p_in(x) * self.g_in(x).sigmoid(), mask))
        )


class OpenFold(nn.Module):
    sides = ("a", "b")
    hidden = 6

    def __init__(self, outgoing):
        super().__init__()
        self._outgoing = outgoing
        self.layer_norm_in, self.layer_norm_out, self.sigmoid = LayerNorm(8), LayerNorm(self.hidden), nn.Sigmoid()
        self.linear_z, self.linear_g = Linear(self.hidden, 8), Linear(8, 8)
        for name in [f"linear_{side}_{part}" for side in self.sides for part in "pg"]:
            self.add_module(name, Linear(8, 2 * self.hidden // len(self.sides)))

    def update(self, z, mask, in_place, adds):
        x = self.layer_norm_in(z)
        values, gates = (torch.cat([self._modules[f"linear_{s}_{part}"](x) for s in self.sides], -1) for part in "pg")
        m = contract(values * self.sigmoid(gates), mask, self._outgoing)
        out = self.sigmoid(self.linear_g(x)) * self.linear_z(self.layer_norm_out(m))
        if in_place and adds:
            return z.add_(out)
        return z.copy_(out) if in_place and len(self.sides) == 2 else out

    def forward(
        self, z, mask=None, inplace_safe=False, use_cuequivariance_multiplicative_update=False, _add_with_inplace=False
    ):
        return self.update(z, mask, inplace_safe, _add_with_inplace)


class FusedOpenFold(OpenFold):
    sides = ("ab",)


class OpenFold3(OpenFold):
    def forward(
        self,
        z,
        mask=None,
        inplace_safe=False,
        use_cueq_triangle_kernels=False,
        use_triton_triangle_kernels=False,
        _add_with_inplace=False,
    ):
        return self.update(z, mask, inplace_safe and not use_cueq_triangle_kernels, _add_with_inplace)


class Protenix(OpenFold):
    def forward(
        self,
        z,
        mask=None,
        inplace_safe=False,
        _add_with_inplace=False,
        _inplace_chunk_size=256,
        triangle_multiplicative="torch",
    ):
        keeps_pair = triangle_multiplicative == "cuequivariance" and self.hidden == 8
        return self.update(z.clone() if keeps_pair else z, mask, inplace_safe, _add_with_inplace)


class SquareProtenix(Protenix):
    hidden = 8


def stand_in(base, outgoing):
    """A layer under the name that its package gives it."""
    name = "Fused" * (base is FusedOpenFold) + "TriangleMultiplication" + ("Outgoing" if outgoing else "Incoming")
    return type(name, (base,), {})(outgoing)
