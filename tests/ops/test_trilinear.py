import random

import pytest
import torch
import torch.nn.functional as F
import torchscript
from support import check, distance, on_kernels, thread_count, twins
from torch import nn
from torch.autograd import forward_ad

import voxboost
from voxboost.functional import bilinear, trilinear
from voxboost.ops.trilinear import blocked


@pytest.fixture(params=["whole", "in blocks"])
def workspace(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(blocked, "WORKSPACE_BYTES", 4096)


def random_contraction(seed):
    """Operands; their expansions and then the summed dimensions; and the rank."""
    draw = random.Random(seed)
    rank = draw.randint(0, 6)
    sizes = [0 if draw.random() < 0.03 else draw.choice([1, 2, 3, 4, 5, 9]) for _ in range(rank)]
    owners = [[i for i in range(rank) if draw.random() < 0.6] for _ in range(4)]
    operands = [torch.randn([1 if draw.random() < 0.1 else sizes[i] for i in own][::-1]) for own in owners[:3]]
    operands = [operand.permute(*range(operand.dim())[::-1]) if operand.dim() else operand for operand in operands]
    absent = [[i - rank * draw.randint(0, 1) for i in draw.sample(range(rank), rank) if i not in own] for own in owners]
    return operands, absent, rank


def by_definition(operands, absent, rank):
    expanded = [operand.double() for operand in operands]
    for position, dimensions in enumerate(absent[:3]):
        for dimension in sorted(each % rank for each in dimensions):
            expanded[position] = expanded[position].unsqueeze(dimension)
    summed = {each % rank for each in absent[3]}
    letters, output = "abcdef"[:rank], "".join("abcdef"[i] for i in range(rank) if i not in summed)
    return torch.einsum(f"{letters},{letters},{letters}->{output}", *expanded)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_random_contractions(dtype, workspace):
    for seed in range(300):
        torch.manual_seed(seed)
        operands, absent, rank = random_contraction(seed)
        operands = [operand.to(dtype).requires_grad_() for operand in operands]
        actual, expected = trilinear(*operands, *absent), by_definition(operands, absent, rank)
        gradient = torch.randn_like(actual)
        results = ([y, *torch.autograd.grad(y, operands, gradient)] for y in (actual, expected))
        for mine, theirs in zip(*results, strict=True):
            assert distance(mine, theirs, floor=1) < 100 * torch.finfo(dtype).eps, seed


def test_the_meaning_is_torchs():
    x, weight, y = torch.randn(5, 3), torch.randn(4, 3, 6), torch.randn(5, 6)
    arguments = x, weight, y, [1, 3], [0], [1, 2], [2, 3]
    for hint in (None, 0, 1, -1):
        assert distance(trilinear(*arguments, unroll_dim=hint), torch._trilinear(*arguments)) < 1e-6


@pytest.mark.parametrize(
    "equation",
    [
        "bi,oij,bj->bo",
        "ib,jio,bj->ob",
        "bi,bj,bo->joi",
        "abi,opij,abj->pabo",
        "bi,ij,bj->b",
        "bi,bj,b->ij",
        "ij,jk,kl->il",
        "bi,iop,bj->bjo",
    ],
)
def test_equations(equation, workspace):
    sizes = dict(zip("abijklop", (2, 37, 19, 21, 5, 6, 18, 3), strict=True))
    operands = [
        torch.randn([sizes[label] for label in term], requires_grad=True)
        for term in equation[: equation.index("-")].split(",")
    ]
    actual, expected = (trilinear(equation, *operands), torch.einsum(equation, *(each.double() for each in operands)))
    results = ([y, *torch.autograd.grad(y.sin().sum(), operands)] for y in (actual / 10, expected / 10))
    assert max(map(distance, *results)) < 1e-5


def test_ellipsis_and_integers():
    operands = torch.randint(9, (2, 1, 3)), torch.randint(9, (4, 3, 5)), torch.randint(9, (7, 5))
    assert torch.equal(trilinear("...i,oij,...j->...o", *operands), torch.einsum("...i,oij,...j->...o", *operands))


def test_gradcheck(workspace):
    tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 4), (3, 2), (5, 4, 2), (5,)]
    ]
    assert torch.autograd.gradcheck(bilinear, tensors, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(bilinear, tensors, check_fwd_over_rev=True)


@pytest.mark.parametrize("shape", [(70, 20, 33, 9), (400, 5, 6, 7), (9, 40, 40, 1)])
@pytest.mark.parametrize("room", [0, 1 << 20])
def test_three_orders_of_derivative_on_the_kernels(shape, room, monkeypatch):
    monkeypatch.setattr("voxboost.ops.trilinear.stepwise.LARGEST_KEPT_BYTES", room)
    batch, first, second, outputs = shape
    tensors = [torch.randn(size) / 3 for size in [(batch, first), (batch, second), (outputs, first, second)]]

    def derivatives(function, sources):
        found, loss = [], function(*sources).square().mean()
        for order in range(3):
            found += torch.autograd.grad(loss, sources, create_graph=order < 2)
            loss = sum(gradient.square().sum() for gradient in found[-3:])
        return found

    expected = derivatives(F.bilinear, [tensor.double().requires_grad_() for tensor in tensors])
    with on_kernels():
        actual = derivatives(bilinear, [tensor.requires_grad_() for tensor in tensors])
    assert max(map(distance, actual, expected)) < 1e-5


def test_strided_inputs_with_leading_dimensions():
    x, y = torch.randn(20, 3, 4).permute(2, 1, 0), torch.randn(4, 3, 50)[..., ::2]
    check("bilinear", x, y, torch.randn(25, 20, 7).permute(2, 1, 0), torch.randn(7))
    check("bilinear", x[0, 0], y[0, 0], torch.randn(7, 20, 25), None)


def test_empty_batch():
    model = voxboost.accelerate(nn.Bilinear(3, 4, 5))
    y = model(torch.empty(0, 3), torch.empty(0, 4))
    y.sum().backward()
    assert y.shape == (0, 5) and torch.equal(model.weight.grad, torch.zeros(5, 3, 4))


def test_an_infinity_stays_an_infinity():
    x, y, weight = torch.rand(9, 5) + 1, torch.rand(9, 21) + 1, torch.rand(18, 5, 21) + 1
    x[2, 3] = float("inf")
    torch.testing.assert_close(bilinear(x, y, weight), F.bilinear(x, y, weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_autocast(dtype):
    tensors = [torch.randn(shape) for shape in [(30, 20), (30, 17), (9, 20, 17), (9,)]]
    assert check("bilinear", *(each.to(dtype) for each in tensors), tolerance=torch.finfo(dtype).eps).dtype == dtype
    for given in (tensors, [each.to(dtype) for each in tensors]):
        with torch.autocast("cpu", dtype):
            actual, stock = bilinear(*given), F.bilinear(*given)
        expected = F.bilinear(*(each.double() for each in given))
        assert actual.dtype == stock.dtype and distance(actual, expected) <= distance(stock, expected) + 1e-6


def test_function_transforms():
    x, y, weights = torch.randn(6, 4, 5), torch.randn(4, 7), torch.randn(3, 5, 6, 7)

    def everything(function, x, y, weights):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x[0], x[1]), y, weights[:, :, 0])).tangent
        per_sample = torch.func.grad(lambda weight, x: function(x, y, weight).sin().sum(), argnums=(0, 1))
        return (
            tangent,
            torch.vmap(function, (0, None, 2))(x, y, weights),
            *torch.vmap(per_sample, (None, 0))(weights[:, :, 0], x),
            torch.func.hessian(lambda y: function(x[0], y, weights[:, :, 0]).square().sum())(y),
        )

    def stock(x, y, weight):
        return torch.einsum("bi,oij,bj->bo", x, weight, y)

    expected = everything(stock, x.double(), y.double(), weights.double())
    assert max(map(distance, everything(bilinear, x, y, weights), expected)) < 1e-5


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_layer_keeps_the_kernels(dynamic):
    torch.compiler.reset()
    ours, exact = twins(nn.Bilinear(20, 17, 9))
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for batch in (12, 31):
        x, y = torch.randn(2, batch, 20, requires_grad=True), torch.randn(2, batch, 17)
        with on_kernels():
            actual = compiled(x, y)
            gradients = torch.autograd.grad(actual.sum(), [x, ours.weight])
        expected = exact(x.double(), y.double())
        assert (
            max(
                map(distance, [actual, *gradients], [expected, *torch.autograd.grad(expected.sum(), [x, exact.weight])])
            )
            < 1e-5
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_exported_layer_needs_no_voxboost():
    model, inputs = voxboost.accelerate(nn.Bilinear(3, 4, 5)), (torch.randn(2, 3), torch.randn(2, 4))
    for graph in (torch.export.export(model, inputs).graph, torchscript.trace(model, inputs).graph):
        assert "aten" in str(graph) and "voxboost::" not in str(graph) and "ops.voxboost" not in str(graph)


def test_opcheck():
    tensors = [torch.randn(shape, requires_grad=True) for shape in [(6, 4), (5, 4, 3), (6, 3), (6, 5)]]
    verdicts = torch.library.opcheck(torch.ops.voxboost.trilinear.default, (*tensors, "bi,oij,bj,bo", 0b1111))
    assert set(verdicts.values()) == {"SUCCESS"}


def test_many_threads():
    with thread_count(64):
        check("bilinear", torch.randn(500, 30), torch.randn(500, 20), torch.randn(10, 30, 20), None)


def test_blocks_fit_the_workspace():
    sizes = {"b": 8192, "i": 512, "j": 512, "o": 512}
    for labels in [("bi", "oij", "bj", "bo"), ("bi", "bj", "bo", "oij")]:
        plan = blocked.plan(labels, tuple(sizes.items()), 1 << 22)
        volumes = [torch.Size(plan.blocks[label] for label in own).numel() for own in (*labels, plan.middle)]
        assert 1 << 19 < sum(volumes) <= 1 << 22


A, B, C = torch.randn(2, 3), torch.randn(4, 3, 5), torch.randn(2, 5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((A, B, C, [1, 2], [0], [1, 2], [2, 3]), "has size"),
        ((A, B, C, [1, 1], [0], [1, 2], [2, 3]), "expand1 .* repeats"),
        ((A, B, C, [1, 3], [0], [1, 2], [3, -1]), "sumdim .* repeats"),
        ((A, B, C, [1, 4], [0], [1, 2], [2, 3]), "expand1 .* out of range"),
        ((A, B, C, [1, 3], [0], [1, 2], [2, 3], 4), "unroll_dim .* out of range"),
        ((A, B, C, [1], [0], [1, 2], [2, 3]), "must be equal"),
        ((A, B, C), "expand1 must hold integers"),
        (("bi,oji,bj->bo", A, B, C), "has size"),
        (("bi,oii,bj->bo", A, B, C), "none repeated"),
        (("bi,oi,bj->bo", A, B, C), "does not fit"),
        (("bi,oij,bj->bz", A, B, C), "no operand has"),
        (("bi,oij,bj", A, B, C), "an output"),
    ],
)
def test_errors_quote_the_shapes(arguments, cause):
    with pytest.raises((RuntimeError, IndexError, TypeError), match=cause + r".*\[2, 3\], \[4, 3, 5\], \[2, 5\]"):
        trilinear(*arguments)


def test_bilinear_errors():
    with pytest.raises(RuntimeError, match=r"float32.*float64"):
        bilinear(A, C.double(), B)
    for arguments in [(A, C[:1], B), (A, A, B), (A, C, B, torch.ones(3))]:
        with pytest.raises(RuntimeError, match="bilinear"):
            bilinear(*arguments)
