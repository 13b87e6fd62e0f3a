"""Operators that MPS gained only in some release of torch."""

from voxboost.core import torch_versions

# By what torch's error calls them. Their backward passes came in the same releases, except for `grid_sampler_3d`'s.
_FIRST_RELEASES = {
    "ConvTranspose 3D": ("ConvTranspose3d", (2, 8)),
    "upsample_nearest3d": ("3D upsampling", (2, 8)),
    "upsample_nearest_exact3d": ("3D upsampling", (2, 8)),
    "upsample_trilinear3d": ("3D upsampling", (2, 8)),
    "max_pool3d": ("MaxPool3d", (2, 9)),
    "max_unpool3d": ("MaxUnpool3d", (2, 9)),
    "aten::avg_pool3d": ("AvgPool3d", (2, 9)),
    "grid_sampler_3d'": ("3D grid_sample", (2, 9)),
}


def add_advice(error: RuntimeError) -> None:
    """If torch raised it for want of such an operator. The advice goes first, since commands show only one line."""
    text = str(error)
    if "MPS" not in text or "on MPS needs torch" in text or not ("not supported" in text or "implemented" in text):
        return
    for name, (layer, release) in _FIRST_RELEASES.items():
        if name in text and release > torch_versions.VERSION:
            needed, installed = (".".join(map(str, each)) for each in (release, torch_versions.VERSION))
            error.args = (
                f"{layer} on MPS needs torch {needed} or later, not {installed}: upgrade, or use the CPU.\n{text}",
            )
            return
