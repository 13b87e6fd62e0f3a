"""Stock layers with their arithmetic replaced. Each slides in beneath any subclass of the user's."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from voxboost.core import devices
from voxboost.core.fusion import IDENTITY, Activation, FixedNorm, Fused, Shortcuts
from voxboost.modules import boundary
from voxboost.modules.options import Options
from voxboost.ops import convolution, handover, max_pooling, normalization, resampling, trilinear

Optional = torch.Tensor | None


class Layer(nn.Module):
    """`_voxboost_run` is the layer on our kernels, or None where they decline."""

    _voxboost_options: ClassVar[Options]
    _voxboost_stock_keeps_layout: ClassVar[bool] = True

    def _voxboost_run(self, x: torch.Tensor) -> Any:
        raise NotImplementedError

    def _voxboost_run_stock(self, x: torch.Tensor) -> Any:
        return super().forward(x)

    def _voxboost_hands_over(self, x: torch.Tensor, leaves: bool) -> bool:
        """What the operator would ask `handover`."""
        return False

    def _voxboost_shortcut(self, x: torch.Tensor, leaves: bool) -> Any:
        """The whole call if stock is faster, or else None. The usual way there takes as long as a small layer."""
        if not self._voxboost_hands_over(x, leaves):
            return None
        y = self._voxboost_run_stock(x)
        return y if x.is_contiguous() else boundary.deliver_stock(y, x, self._voxboost_options)

    def _voxboost_deliver(self, y: Any, x: torch.Tensor) -> Any:
        return boundary.deliver(y, x, self._voxboost_options.channels_last, self._voxboost_stock_keeps_layout)

    def forward(self, input: torch.Tensor) -> Any:
        y = self._voxboost_run(input)
        if y is None:
            return boundary.deliver_stock(self._voxboost_run_stock(input), input, self._voxboost_options)
        return self._voxboost_deliver(y, input)


class Convolution(Layer):
    def _voxboost_run(self: Any, x: torch.Tensor, epilogue: Fused | None = None) -> Optional:
        return self._voxboost_convolve(x, self.weight, self.bias, self.output_padding, epilogue)

    def _voxboost_hands_over(self: Any, x: torch.Tensor, leaves: bool) -> bool:
        extra = self.output_padding if self.transposed else None
        window = self.stride, self.padding, self.dilation, self.groups, extra, self.padding_mode
        return convolution.hands_over(
            x, self._parameters.get("weight"), self._voxboost_options.winograd, leaves, window
        )

    def _voxboost_convolve(
        self: Any, x: torch.Tensor, weight: torch.Tensor, bias: Optional, extra: Any, epilogue: Fused | None = None
    ) -> Optional:
        return convolution.convolution(
            *(x, weight, bias, self.stride, self.padding, self.dilation, self.groups),
            transposed=self.transposed,
            output_padding=extra,
            padding_mode=self.padding_mode,
            winograd=self._voxboost_options.winograd,
            epilogue=epilogue,
            leaves=boundary.result_leaves(),
        )


class Conv3d(Convolution, nn.Conv3d):
    forward = nn.Conv3d.forward

    def _voxboost_run_stock(self, x: torch.Tensor) -> torch.Tensor:
        return nn.Conv3d._conv_forward(self, x, self.weight, self.bias)

    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: Optional) -> torch.Tensor:
        y = self._voxboost_convolve(input, weight, bias, 0)
        if y is None:
            return boundary.deliver_stock(super()._conv_forward(input, weight, bias), input, self._voxboost_options)
        return self._voxboost_deliver(y, input)


class ConvTranspose3d(Convolution, nn.ConvTranspose3d):
    def _voxboost_run_stock(self: Any, x: torch.Tensor) -> torch.Tensor:
        window = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return F.conv_transpose3d(x, self.weight, self.bias, *window)

    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        if self.padding_mode != "zeros":
            return nn.ConvTranspose3d.forward(self, input, output_size)
        geometry: Any = self.stride, self.padding, self.kernel_size, 3, self.dilation
        extra = self.output_padding if output_size is None else self._output_padding(input, output_size, *geometry)
        weight, bias = self.weight, self.bias  # once only: a parametrisation may have state
        y = self._voxboost_convolve(input, weight, bias, extra)
        if y is None:
            y = F.conv_transpose3d(input, weight, bias, self.stride, geometry[1], extra, self.groups, self.dilation)
            return boundary.deliver_stock(y, input, self._voxboost_options)
        return self._voxboost_deliver(y, input)


class Norm(Layer):
    _voxboost_operator: ClassVar[str]

    def _voxboost_run(self, x: torch.Tensor, activation: Activation = IDENTITY, in_place: bool = False) -> Optional:
        raise NotImplementedError

    def _voxboost_run_stock(self, x: torch.Tensor) -> torch.Tensor:
        return normalization.stock(super(Layer, self).forward, x, shield=self._voxboost_needs_shield(x))

    def _voxboost_needs_shield(self, x: torch.Tensor) -> bool:
        """Whether stock could get a channels-last gradient that it misreads."""
        return True

    def _voxboost_hands_over(self, x: torch.Tensor, leaves: bool) -> bool:
        return handover.applies(self._voxboost_operator, handover.norm, x)


class BatchNorm3d(Norm, nn.BatchNorm3d):
    _voxboost_operator = "batch_norm"

    def _voxboost_run_stock(self, x: torch.Tensor) -> torch.Tensor:
        if self.training or self.running_mean is None or torch.is_grad_enabled():
            return super()._voxboost_run_stock(x)
        return super(Layer, self).forward(x)  # with nothing to sum, it is as accurate in either layout

    def _voxboost_needs_shield(self, x: torch.Tensor) -> bool:
        return not (boundary.result_leaves() and type(x) is torch.Tensor and x.is_contiguous())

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
    _voxboost_operator = "instance_norm"
    _voxboost_stock_keeps_layout = False

    def _voxboost_run(self, x: torch.Tensor, activation: Activation = IDENTITY, in_place: bool = False) -> Optional:
        own_statistics = self.training or not self.track_running_stats
        arguments = (self.running_mean, self.running_var, self.weight, self.bias, own_statistics, self.momentum or 0.0)
        return normalization.instance_norm(x, *arguments, self.eps, activation, Shortcuts(in_place), self.num_features)


class GroupNorm(Norm, nn.GroupNorm):
    _voxboost_operator = "group_norm"

    def _voxboost_needs_shield(self, x: torch.Tensor) -> bool:
        return False  # it converts the gradient itself

    def _voxboost_run(self, x: torch.Tensor, activation: Activation = IDENTITY, in_place: bool = False) -> Optional:
        return normalization.group_norm(
            x, self.num_groups, self.weight, self.bias, self.eps, activation, Shortcuts(in_place)
        )


class Resampling(Layer):
    def _voxboost_call(self) -> tuple[Any, tuple[Any, ...]]:
        """The operator, and its arguments after the input."""
        raise NotImplementedError

    def _voxboost_run(self, x: torch.Tensor) -> Any:
        operator, arguments = self._voxboost_call()
        return operator(x, *arguments)

    def _voxboost_hands_over(self, x: torch.Tensor, leaves: bool) -> bool:
        operator, arguments = self._voxboost_call()
        return operator.stock_is_faster(x, *arguments)


class MaxPool3d(Resampling, nn.MaxPool3d):
    def _voxboost_call(self) -> tuple[Any, tuple[Any, ...]]:
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return max_pooling.max_pool, (*window, self.return_indices)


class AdaptiveMaxPool3d(Resampling, nn.AdaptiveMaxPool3d):
    def _voxboost_call(self) -> tuple[Any, tuple[Any, ...]]:
        return max_pooling.adaptive_max_pool, (self.output_size, self.return_indices)


class AvgPool3d(Resampling, nn.AvgPool3d):
    _voxboost_stock_keeps_layout = False

    def _voxboost_call(self) -> tuple[Any, tuple[Any, ...]]:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return resampling.average_pool, (*window, self.count_include_pad, self.divisor_override)


class AdaptiveAvgPool3d(Resampling, nn.AdaptiveAvgPool3d):
    def _voxboost_call(self) -> tuple[Any, tuple[Any, ...]]:
        return resampling.adaptive_average_pool, (self.output_size,)


class Upsample(Resampling, nn.Upsample):
    def _voxboost_call(self) -> tuple[Any, tuple[Any, ...]]:
        scaling = self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        return resampling.interpolate, scaling


class Nonlinearity(Layer):
    def _voxboost_hands_over(self, x: torch.Tensor, leaves: bool) -> bool:
        return handover.applies("activate", handover.activation, x)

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
