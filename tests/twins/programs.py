"""Makes a program from a seed. It has two variants, which differ in one thing.

Its body is an operator of `torch.testing`'s `op_db` or a module of its `module_db`, followed by a custom operator.
"""

import contextlib
import itertools
import random
import re
from unittest import mock

import torch
from torch.utils import _pytree as pytree

VARIATIONS = (
    *("nothing", "size", "type", "scalar", "tensor constant", "setting"),
    *("fake's shape", "fake's strides", "schema", "backward", "dynamic range", "dynamic size"),
    *("lowering", "decomposition", "fallback", "pattern"),
)
SETTINGS = (
    {"emulate_precision_casts": True},
    {"fallback_random": True},
    {"inplace_buffers": False},
    {"always_keep_tensor_constants": True},
    {"constant_and_index_propagation": False},
    {"unroll_reductions_threshold": 1},
)
_SAMPLES = 8


class Program:
    def __init__(self, seed):
        self.seed, self.variation = seed, VARIATIONS[seed % len(VARIATIONS)]
        dice = random.Random(seed)
        self.differs_by_rank = dice.random() < 0.5  # Otherwise by job.
        self.ranks_take_turns = dice.random() < 0.5
        self._is_module, self._body, self._sample = dice.random() < 0.25, dice.random(), dice.randrange(_SAMPLES)
        self._trains = dice.random() < 0.6 or self.variation == "backward"
        self._setting = dice.choice(SETTINGS)

    def run(self, variant, device):
        """The outputs and gradients."""
        differs = lambda variation: variant == 1 and self.variation == variation
        torch._dynamo.reset()
        self._reseed()
        body, inputs, parameters = self._make_body(
            device, torch.float64 if differs("type") else torch.float32, self._sample + differs("size")
        )
        custom = self._define_operator(differs)
        scale, offset = 3.0 if differs("scalar") else 2.0, [1.0, 5.0 if differs("tensor constant") else 2.0] * 3
        rows = torch.rand(6, 4, device=device, requires_grad=self._trains)
        tokens = torch.rand(40_000 if differs("dynamic size") else 12, device=device)
        if self.variation.startswith("dynamic"):
            torch._dynamo.mark_dynamic(tokens, 0, min=4, max=100 if differs("dynamic range") else 50_000)

        def function(inputs, rows, tokens):
            mixed = rows.sin() * scale + torch.tensor(offset, device=device)[:, None]
            return body(*inputs[0], **inputs[1]), custom(mixed).cos() * tokens.amax()

        with self._changed_inductor(differs, custom), torch.set_grad_enabled(self._trains):
            self._reseed()
            outputs = _tensors(torch.compile(function)(inputs, rows, tokens))
            leaves = [each for each in (*_tensors(inputs), *parameters, rows) if each.requires_grad and each.is_leaf]
            losses = [each.sum().real for each in outputs if each.requires_grad]
            gradients = torch.autograd.grad(losses, leaves, allow_unused=True) if losses else ()
        return [each.detach().to_dense().cpu().clone() for each in (*outputs, *_tensors(gradients))]

    def body_name(self):
        return self._choose_body().name

    def _reseed(self):
        random.seed(self.seed)
        torch.manual_seed(self.seed)

    def _choose_body(self):
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db

        # The results of these are whatever the memory held.
        defined = [op for op in op_db if not re.search("empty|resize|attention_forward", op.name)]
        choices = module_db if self._is_module else [op for op in defined if torch.float32 in op.dtypes]
        return choices[int(self._body * len(choices))]

    def _make_body(self, device, dtype, number):
        info = self._choose_body()
        if self._is_module:
            samples = info.module_inputs_func(
                info, device=device, dtype=dtype, requires_grad=self._trains, training=True
            )
            samples = [each for each in samples if each.forward_input is not None]
            sample = samples[number % len(samples)]
            module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).to(
                device, dtype
            )
            return module, (sample.forward_input.args, sample.forward_input.kwargs), list(module.parameters())
        needs_gradient = self._trains and info.supports_autograd
        samples = list(itertools.islice(info.sample_inputs_func(info, device, dtype, needs_gradient), _SAMPLES + 1))
        sample = samples[number % len(samples)]
        return info.op, ((sample.input, *sample.args), sample.kwargs), []

    def _define_operator(self, differs):
        """It keeps some rows. Its name is the same in both variants."""
        kept, slope = 3 if differs("fake's shape") else 5, 4.0 if differs("backward") else 2.0
        is_transposed = differs("fake's strides")

        def arranged(x):
            return x[:kept].t().clone(memory_format=torch.contiguous_format).t() if is_transposed else x[:kept].clone()

        def backward(_, gradient):
            return torch.nn.functional.pad(gradient, (0, 0, 0, 6 - kept)) * slope, None

        schema = f"(Tensor x, float shift={1.5 if differs('schema') else 0.5}) -> Tensor"
        default = 1.5 if differs("schema") else 0.5
        name = f"twins{self.seed}::keep"
        custom = torch.library.custom_op(
            name, lambda x, shift=default: arranged(x + shift), mutates_args=(), schema=schema
        )
        custom.register_fake(lambda x, shift=default: arranged(x))
        custom.register_autograd(backward)
        return custom

    @contextlib.contextmanager
    def _changed_inductor(self, differs, custom):
        from torch._inductor import config, decomposition, lowering, pattern_matcher
        from torch._inductor.fx_passes import post_grad

        aten, patterns = torch.ops.aten, post_grad.pass_patterns[0]
        with (
            config.patch(self._setting if differs("setting") else {}),
            mock.patch.dict(lowering.lowerings),
            mock.patch.dict(decomposition.select_decomp_table()) as decompositions,
            contextlib.ExitStack() as undo,
        ):
            if differs("lowering"):
                lowering.register_lowering(custom._opoverload)(lambda x, *_: lowering.slice_(x, 0, 1, 6))
            if differs("decomposition"):
                decompositions[aten.sin.default] = lambda x: x * 0.5
            if differs("fallback"):
                lowering.lowerings[aten.sin.default] = lowering.fallback_handler(aten.sin.default, False)
            if differs("pattern"):
                sine = pattern_matcher.CallFunction(aten.sin.default, pattern_matcher.Arg())
                to_tanh = lambda match, x: match.replace_by_example(torch.tanh, [x])
                pattern_matcher.register_graph_pattern(sine, pass_dict=patterns)(to_tanh)
                undo.callback(patterns["call_function", aten.sin.default].pop)
            yield


def _tensors(tree):
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]
