"""The text of a moved graph. `end_to_end/test_devices.py` compares whole graphs with stock's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compile_once.core.compilers.inductor.graphs.moving.code import CodeMover, rename_files
from compile_once.core.compilers.inductor.graphs.plain import NotPlain

# `{index}` is the device's. `{number}` is any other number, which may happen to be equal.
CODE = """\
from torch._C import _cuda_getCurrentRawStream as get_raw_stream
#   %x : Tensor "f32[{number}][1]cuda:{index}" = PlaceHolder[target=x]
stream_k_0 = async_compile.triton('stream_k_0', '''
    triton_meta={{'device': DeviceProperties(type='cuda', index={index}, cc={number})}},
def stream_k_0(x):
    stream{number} = tl.load(x + {number})  # On cuda:{number}.
''', device_str='cuda')
def call(args):
    device_put_{number}, x = args
    with torch.cuda._DeviceGuard({index}):
        torch.cuda.set_device({index})
        semaphores_cuda_{index} = empty_strided_cuda(({number}, ), (1, ), torch.uint32)
        buf{number} = torch.ops.my_cuda.randperm.default({number}, device=device(type='cuda', index={index}))
        stream{index} = get_raw_stream({index})
        stream_k_0.run(device_put_{number}, {number}, stream=stream{index})
"""
numbers = st.sampled_from([0, 1, 2, 10, 11, 12, 21])


@given(numbers, numbers, numbers)
def test_the_index_is_changed_and_no_other_number(source, target, number):
    mover, code = CodeMover(source, target), CODE.format(index=source, number=number)
    mover.check(code, {})
    assert mover.move(code) == CODE.format(index=target, number=number)


@pytest.mark.parametrize(
    "line",
    [
        "torch.cuda.set_device(13)",
        "torch.cuda.synchronize(1)",
        'empty_strided_p2p((4, ), (1, ), torch.float32, torch.device("cuda:1"), group_name="0")',
        "stream2 = torch.Stream(1)",
        "torch.ops.mine.copy.default(x, device=1)",
        "torch.ops.mine.copy.default(x, ' # ', 'cuda:1')",
    ],
)
def test_code_that_speaks_of_a_device_in_another_way_is_refused(line):
    with pytest.raises(NotPlain, match="may stand for a device's index"):
        CodeMover(1, 2).check(f"{CODE.format(index=1, number=4)}        {line}\n", {})


def test_a_file_is_renamed_with_its_folder():
    old, new, other = (f"c{letters}{'a' * 49}" for letters in ("bc", "de", "fg"))
    text = "/tmp/{0[1]}{0[2]}/{0}.py join('{0[1]}{0[2]}', '{0}.py') {0} /tmp/fg/{1}.py"
    assert rename_files(text.format(old, other), {old: new}) == text.format(new, other)


def test_the_body_of_a_users_kernel_is_left_as_it_is():
    kernel = "@triton.jit\ndef kernel(\n    stream0, stream1\n):\n\n    return pick(stream=stream1)\n"
    around = "DeviceProperties(type='cuda', index={0}, cc=90)\n{1}def call(args):\n    kernel.run(stream=stream{0})\n"
    assert CodeMover(1, 0).move(around.format(1, kernel)) == around.format(0, kernel)
