"""Keys as stored, for the MLA tests' oracle. It shares no code with the library's codecs.

An MXFP4 row here is its packed codes followed by its scales, and a row of V4 has its scales too.
"""

import functools

import torch

RECORD, MXFP4, V4 = "fp8_ds_mla", "mxfp4", "fp8_ds_v4"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@functools.cache
def _tables(device):
    """The value of each e2m1 code, and the midpoints between their sizes."""
    return torch.cat([E2M1, -E2M1]).double().to(device), ((E2M1[1:] + E2M1[:-1]) / 2).to(device)


def _power_of_two(exponent):
    return ((exponent.long() + 1023) << 52).view(torch.float64)


def encode(x, cache):
    """Some nearby values that the format holds. A record's scales are not powers of two."""
    if cache == RECORD:
        groups = x[..., :512].unflatten(-1, (4, 128))
        scale = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 448
        codes = (groups / scale).to(torch.float8_e4m3fn).flatten(-2)
        parts = codes, scale.flatten(-2), x[..., 512:].bfloat16()
        return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)
    if cache == V4:
        groups = x[..., :448].unflatten(-1, (7, 64))
        exponent = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(-126, 127)
        codes = (groups * _power_of_two(-exponent).float()).to(torch.float8_e4m3fn).flatten(-2)
        scales = torch.nn.functional.pad((exponent + 127).byte().flatten(-2), (0, 1), value=255)
        parts = codes, x[..., 448:].bfloat16(), scales
        return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)
    if cache == MXFP4:
        blocks = x.unflatten(-1, (-1, 32))
        exponent = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil().clamp(-127, 127)
        sizes = (blocks.abs() * _power_of_two(-exponent).float()).contiguous()
        codes = torch.bucketize(sizes, _tables(x.device)[1], out_int32=True).byte()
        codes = (codes + 8 * (blocks < 0).byte()).flatten(-2)
        scales = (exponent + 127).nan_to_num(255).byte().flatten(-2)
        return torch.cat([codes[..., ::2] + 16 * codes[..., 1::2], scales], -1)
    return x.to(cache)


def v4_pages(rows, junk=0):
    """Regroup `[pages, page_size, 584]` as the format does, with `junk` around every page."""
    stored = torch.cat([part.flatten(1) for part in rows.split([576, 8], -1)], 1)
    size = stored.shape[1]
    room = stored.new_full((len(stored) + 2, size + 576 - size % 576), junk)
    return room[1:-1, :size].copy_(stored).unflatten(1, rows.shape[1:])


def decode(stored, cache):
    """Float64, without the scale of an FP8 cache."""
    if cache == RECORD:
        codes, scale, rope = (part.contiguous() for part in stored.split([512, 16, 128], -1))
        groups = codes.view(torch.float8_e4m3fn).double().unflatten(-1, (4, 128))
        latent = groups.mul_(scale.view(torch.float32)[..., None]).flatten(-2)
        return torch.cat([latent, rope.view(torch.bfloat16).double()], -1)
    if cache == V4:
        codes, rope, exponent, _ = (
            part.contiguous() for part in stored.split([448, 128, 7, 1], -1)
        )
        scale = _power_of_two(exponent.long() - 127).masked_fill(exponent == 255, torch.nan)
        groups = codes.view(torch.float8_e4m3fn).double().unflatten(-1, (7, 64)) * scale[..., None]
        return torch.cat([groups.flatten(-2), rope.view(torch.bfloat16).double()], -1)
    if cache == MXFP4:
        blocks = stored.shape[-1] // 17
        packed, exponent = stored.split([16 * blocks, blocks], -1)
        codes = torch.stack([packed % 16, packed // 16], -1).flatten(-2)
        values = _tables(stored.device)[0][codes.int()].unflatten(-1, (blocks, 32))
        scale = _power_of_two(exponent.long() - 127).masked_fill(exponent == 255, torch.nan)
        return values.mul_(scale[..., None]).flatten(-2)
    return stored.double()
