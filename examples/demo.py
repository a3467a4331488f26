"""Trains and evaluates `raw_ddp.py` on several ranks, without and with compile-once, from cold caches."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import compile_log


def run_rank(result: Path) -> None:
    import torch._dynamo  # noqa: F401  The optimizer imports this, which takes seconds with or without the library.
    import torch.distributed as dist

    import compile_once
    import raw_ddp

    compile_log.install(int(os.environ["RANK"]))
    with compile_once.activate() as job:
        device = raw_ddp.set_up()
        dist.barrier()
        started = time.monotonic()
        loss = raw_ddp.train_and_evaluate(job, device)
        dist.barrier()
        if dist.get_rank() == 0:
            result.write_text(json.dumps({"seconds": time.monotonic() - started, "loss": loss, "mode": raw_ddp.MODE}))
    dist.destroy_process_group()


def run_job(ranks: int, *, library: bool) -> tuple[str, dict[str, str]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = os.environ | {
            "COMPILE_ONCE_DISABLE": str(not library),
            "TRITON_CACHE_DIR": str(folder / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "OMP_NUM_THREADS": "1",
            "TRITON_DEFAULT_FP_FUSION": "1",  # The default. Triton 3.9 warns in every process where it is unset.
            compile_log.VARIABLE: str(folder / "compiles"),
        }
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        script = [__file__, "--result", str(folder / "result")]
        subprocess.run([*torchrun, f"--nproc-per-node={ranks}", *script], env=environment, check=True)
        compiles, result = compile_log.read(folder / "compiles"), json.loads((folder / "result").read_text())
    return result["mode"], {
        "compiles": str(len(compiles)),
        "distinct kernels": str(len({each.key for each in compiles})),
        "seconds": f"{result['seconds']:.1f}",
        "eval loss": f"{result['loss']:.6f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4, choices=range(1, 65), metavar="1..64")
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.result:
        run_rank(options.result)
        return
    (mode, stock), (_, once) = (run_job(options.ranks, library=library) for library in (False, True))
    print(f"\n{options.ranks} ranks, {mode}\n\n{'':18}{'stock':>10}{'compile-once':>15}")
    for row in stock:
        print(f"{row:18}{stock[row]:>10}{once[row]:>15}")


if __name__ == "__main__":
    main()
