"""Which GPU the library waits for. CUDA is a stand-in here. `test_gpu_devices.py` has the real one."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode


@pytest.mark.any_stack
def test_a_rank_that_never_sets_its_device_waits_for_that_of_its_tensors_and_for_no_other(cluster):
    def scenario(_):
        from compile_once.core.compilers import device
        from compile_once.core.compilers.inductor.pending_work import is_gpu_idle
        from compile_once.core.utils import gpus

        with FakeTensorMode():
            inputs = [3, torch.ones(1), (torch.ones(1, device="cuda:2"),)]
        waited = []
        torch.cuda.is_initialized, torch.cuda.current_device, torch.cuda.device_count = (
            lambda: True,
            lambda: 0,
            lambda: 4,
        )
        torch._C._cuda_hasPrimaryContext = lambda index: index == 2
        torch.cuda.synchronize = lambda index=0: waited.append(index)
        for wait in (device.synchronize, is_gpu_idle):
            wait()
            with device.working_on(inputs):
                wait()
        gpus.synchronize_all()
        return waited

    assert cluster.run(scenario)[0] == [2, 2, 2]
