"""The oracle's own reading of the format "int4", with the rotation as a matrix."""

import torch

import foveal

# A test problem keeps a head as one row of bytes: its scale, and later its codes.
_SCALE, _CODES = slice(4, 6), 16


def rotation(size, device="cpu"):
    """Float64 R, for which the codes stand for `x @ R`."""
    signs = [(-1) ** bin(nth & (nth >> 1)).count("1") for nth in range(size)]
    rows = [[s * (-1) ** bin(i & j).count("1") for j in range(size)] for i, s in enumerate(signs)]
    return torch.tensor(rows, dtype=torch.float64, device=device) / size**0.5


def levels_of(data):
    """The odd levels, from -15 to 15, in the order of the rotated columns."""
    words = data[..., 0::2].long() + 256 * data[..., 1::2].long()
    return torch.cat([words // 16**nth % 16 for nth in range(4)], -1) * 2 - 15


def values_of(x):
    """The float64 values of a `Quantized`."""
    rotated = levels_of(x.data) * x.scale.double()[..., None]
    found = rotated @ rotation(rotated.shape[-1], rotated.device).T
    return found if x.calibration is None else found * x.calibration[1] + x.calibration[0]


def random_calibration(kv_heads, size, device):
    means, logs = torch.randn(2, kv_heads, size, device=device)
    return torch.stack([means * 0.5, (logs * 0.3).exp()])


def store_rows(rows, x):
    """Encode the heads `x` into rows of as many bytes."""
    found = foveal.quantize(x, "int4", backend="reference")
    rows[..., _CODES : _CODES + x.shape[-1] // 2] = found.data
    rows[..., _SCALE] = found.scale.flatten().view(torch.uint8).view(*found.scale.shape, 2)


def from_rows(rows, calibration=None, by_head=False):
    """A `Quantized` whose data is a view. `by_head` makes a head's scales neighbours."""
    rows = rows.view(torch.uint8)
    scale = (rows[..., 4].short() | rows[..., 5].short() << 8).view(torch.float16).contiguous()
    scale = scale.mT.contiguous().mT if by_head else scale
    data = rows[..., _CODES : _CODES + rows.shape[-1] // 2]
    return foveal.Quantized(data, scale, "int4", calibration)
