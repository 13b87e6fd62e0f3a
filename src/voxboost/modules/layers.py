"""Stock layers with their arithmetic replaced. Each slides in beneath any subclass of the user's."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from voxboost.core import devices
from voxboost.core.fusion import IDENTITY, Activation, FixedNorm, Fused, Shortcuts
from voxboost.modules import boundary
from voxboost.modules.options import Options
from voxboost.ops import convolution, max_pooling, normalization, resampling, trilinear

Optional = torch.Tensor | None


class Layer(nn.Module):
    """`_voxboost_run` is the layer on our kernels, or None where they decline."""

    _voxboost_options: ClassVar[Options]
    _voxboost_stock_keeps_layout: ClassVar[bool] = True

    def _voxboost_run(self, x: torch.Tensor) -> Any:
        raise NotImplementedError

    def _voxboost_deliver(self, y: Any, x: torch.Tensor) -> Any:
        return boundary.deliver(y, x, self._voxboost_options.channels_last, self._voxboost_stock_keeps_layout)

    def forward(self, input: torch.Tensor) -> Any:
        y = self._voxboost_run(input)
        return super().forward(input) if y is None else self._voxboost_deliver(y, input)


class Conv3d(Layer, nn.Conv3d):
    def _voxboost_run(self, x: torch.Tensor, epilogue: Fused | None = None) -> Optional:
        return self._voxboost_convolve(x, self.weight, self.bias, epilogue)

    def _voxboost_convolve(
        self, x: torch.Tensor, weight: torch.Tensor, bias: Optional, epilogue: Fused | None
    ) -> Optional:
        arguments = weight, bias, self.stride, self.padding, self.dilation, self.groups
        winograd = self._voxboost_options.winograd
        return convolution.convolution(
            x, *arguments, padding_mode=self.padding_mode, winograd=winograd, epilogue=epilogue
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return nn.Conv3d.forward(self, input)

    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: Optional) -> torch.Tensor:
        y = self._voxboost_convolve(input, weight, bias, None)
        return super()._conv_forward(input, weight, bias) if y is None else self._voxboost_deliver(y, input)


class ConvTranspose3d(Layer, nn.ConvTranspose3d):
    def _voxboost_run(self, x: torch.Tensor, epilogue: Fused | None = None) -> Optional:
        return self._voxboost_convolve(x, self.weight, self.bias, self.output_padding, epilogue)

    def _voxboost_convolve(
        self, x: torch.Tensor, weight: torch.Tensor, bias: Optional, extra: Any, epilogue: Fused | None
    ) -> Optional:
        arguments = weight, bias, self.stride, self.padding, self.dilation, self.groups
        winograd = self._voxboost_options.winograd
        return convolution.convolution(
            x, *arguments, transposed=True, output_padding=extra, winograd=winograd, epilogue=epilogue
        )

    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        if self.padding_mode != "zeros":
            return nn.ConvTranspose3d.forward(self, input, output_size)
        geometry: Any = self.stride, self.padding, self.kernel_size, 3, self.dilation
        extra = self._output_padding(input, output_size, *geometry)
        weight, bias = self.weight, self.bias  # once only: a parametrisation may have state
        y = self._voxboost_convolve(input, weight, bias, extra, None)
        if y is None:
            return F.conv_transpose3d(input, weight, bias, self.stride, geometry[1], extra, self.groups, self.dilation)
        return self._voxboost_deliver(y, input)


class Norm(Layer):
    def _voxboost_run(self, x: torch.Tensor, activation: Activation = IDENTITY, in_place: bool = False) -> Optional:
        raise NotImplementedError

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        y = self._voxboost_run(input)
        if y is None:
            return normalization.stock(super(Layer, self).forward, input)
        return self._voxboost_deliver(y, input)


class BatchNorm3d(Norm, nn.BatchNorm3d):
    def _voxboost_run(self, x: torch.Tensor, activation: Activation = IDENTITY, in_place: bool = False) -> Optional:
        if torch.compiler.is_compiling() or not isinstance(x, torch.Tensor) or not devices.back_end(x):
            return None  # before the counter is read, which would break a graph
        counter = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum = self.momentum
        if momentum is None:
            momentum = 0.0 if counter is None else 1 / (int(counter) + 1)
        uses_running = not self.training or self.track_running_stats
        mean, variance = (self.running_mean, self.running_var) if uses_running else (None, None)
        training = self.training or (mean is None and variance is None)
        y = normalization.batch_norm(
            x, mean, variance, self.weight, self.bias, training, momentum, self.eps, activation, Shortcuts(in_place)
        )
        if y is not None and counter is not None:
            counter.add_(1)
        return y

    def _voxboost_fixed_statistics(self) -> FixedNorm | None:
        if self.training or self.running_mean is None or self.running_var is None:
            return None
        return FixedNorm(self.running_mean, self.running_var, self.weight, self.bias, self.eps)


class InstanceNorm3d(Norm, nn.InstanceNorm3d):
    _voxboost_stock_keeps_layout = False

    def _voxboost_run(self, x: torch.Tensor, activation: Activation = IDENTITY, in_place: bool = False) -> Optional:
        own_statistics = self.training or not self.track_running_stats
        arguments = (self.running_mean, self.running_var, self.weight, self.bias, own_statistics, self.momentum or 0.0)
        return normalization.instance_norm(x, *arguments, self.eps, activation, Shortcuts(in_place), self.num_features)


class GroupNorm(Norm, nn.GroupNorm):
    def _voxboost_run(self, x: torch.Tensor, activation: Activation = IDENTITY, in_place: bool = False) -> Optional:
        return normalization.group_norm(
            x, self.num_groups, self.weight, self.bias, self.eps, activation, Shortcuts(in_place)
        )


class MaxPool3d(Layer, nn.MaxPool3d):
    def _voxboost_run(self, x: torch.Tensor) -> Any:
        return max_pooling.max_pool(
            x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices
        )


class AdaptiveMaxPool3d(Layer, nn.AdaptiveMaxPool3d):
    def _voxboost_run(self, x: torch.Tensor) -> Any:
        return max_pooling.adaptive_max_pool(x, self.output_size, self.return_indices)


class AvgPool3d(Layer, nn.AvgPool3d):
    _voxboost_stock_keeps_layout = False

    def _voxboost_run(self, x: torch.Tensor) -> Optional:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return resampling.average_pool(x, *window, self.count_include_pad, self.divisor_override)


class AdaptiveAvgPool3d(Layer, nn.AdaptiveAvgPool3d):
    def _voxboost_run(self, x: torch.Tensor) -> Optional:
        return resampling.adaptive_average_pool(x, self.output_size)


class Upsample(Layer, nn.Upsample):
    def _voxboost_run(self, x: torch.Tensor) -> Optional:
        return resampling.interpolate(
            x, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


class Nonlinearity(Layer):
    def _voxboost_activation(self) -> Activation | None:
        raise NotImplementedError

    def _voxboost_run(self, x: torch.Tensor, owned: bool = False) -> Optional:
        """`owned` says that nothing else holds `x`. Otherwise, stock is the one to work in place."""
        activation = None if getattr(self, "inplace", False) and not owned else self._voxboost_activation()
        return None if activation is None else normalization.activate(x, activation, owned)


class ReLU(Nonlinearity, nn.ReLU):
    def _voxboost_activation(self) -> Activation:
        return Activation("relu")


class LeakyReLU(Nonlinearity, nn.LeakyReLU):
    def _voxboost_activation(self) -> Activation:
        return Activation("leaky_relu", self.negative_slope)


class PReLU(Nonlinearity, nn.PReLU):
    def _voxboost_activation(self) -> Activation:
        return Activation("prelu", slopes=self.weight)


class ELU(Nonlinearity, nn.ELU):
    def _voxboost_activation(self) -> Activation:
        return Activation("elu", self.alpha)


class SiLU(Nonlinearity, nn.SiLU):
    def _voxboost_activation(self) -> Activation:
        return Activation("silu")


class GELU(Nonlinearity, nn.GELU):
    def _voxboost_activation(self) -> Activation | None:
        return {"none": Activation("gelu"), "tanh": Activation("gelu_tanh")}.get(self.approximate)


class Bilinear(Layer, nn.Bilinear):
    def forward(self, input1: torch.Tensor, input2: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return trilinear.bilinear(input1, input2, self.weight, self.bias)


LAYERS: tuple[type[Layer], ...] = (
    *(Conv3d, ConvTranspose3d, BatchNorm3d, InstanceNorm3d, GroupNorm),
    *(MaxPool3d, AdaptiveMaxPool3d, AvgPool3d, AdaptiveAvgPool3d, Upsample),
    *(ReLU, LeakyReLU, PReLU, ELU, SiLU, GELU, Bilinear),
)
